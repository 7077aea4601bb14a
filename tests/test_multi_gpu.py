"""The multi_gpu suite, on CPU processes that talk through Gloo on loopback."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.backends.cuda import Rocm
from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.backends.sim import Simulated
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.lifetime import is_running
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.process.steps import Context, raised
from pytest_amdgpu.process.supervisor import TaskResult
from pytest_amdgpu.results.document import CellKey, Environment, Matrix
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.multi_gpu import plans, transfers
from pytest_amdgpu.suites.multi_gpu import ranks as ranks_module
from pytest_amdgpu.suites.multi_gpu.plans import Gpus, library_for
from pytest_amdgpu.suites.multi_gpu.ranks import Ranks
from pytest_amdgpu.suites.protocol import Choices, recipes_of
from pytest_amdgpu.suites.test_multi_gpu import measure as measure_cell

RIG = Path(__file__).parent / "rigs/several_cards"


@pytest.fixture(scope="module")
def fault(tmp_path_factory):
    file = tmp_path_factory.mktemp("cards") / "fault"
    file.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(RIG)
        for name, value in {"CARD_FAULT": file, "PYTHONPATH": RIG, "OMP_NUM_THREADS": 1}.items():
            patch.setenv(name, str(value))
        yield file


@pytest.fixture(scope="module")
def device(fault):
    with closing(Device.detect(Open("several_cards", None, False), 60, [])) as found:
        yield found


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks()) as group:
        yield group


@pytest.fixture
def measure(device, ranks, fault):
    def measure(name, planted="", dtype="float32"):
        fault.write_text(planted)
        return measure_cell(CellKey("multi_gpu", name, dtype, "forward"), device, ranks)

    return measure


def title_of(cell):
    environment = Environment(backend="several_cards", device_name="", torch="")
    (finding,) = findings(Matrix(complete=True, evidence="simulated", environment=environment, cells=[cell]))
    assert finding.example.script
    return finding.title


@pytest.mark.end_to_end
def test_sound_cards_pass_and_talk_only_on_loopback(measure):
    keys = [key for key in recipes_of("multi_gpu", Choices()) if key.dtype == "float32" or "all_reduce" in key.name]
    cells = [measure(key.name, dtype=key.dtype) for key in keys]
    assert {(cell.status, *cell.cases.items()) for cell in cells} == {("pass", ("pass", 2))}
    assert {cell.metrics.get("library") for cell in cells} == {None, "gloo"}
    sockets = [found for child in psutil.Process().children(recursive=True) for found in sockets_of(child)]
    assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}


def sockets_of(process):
    return process.net_connections() if is_running(process.pid) else []


@pytest.mark.parametrize(
    ("name", "spoilt", "title", "detail"),
    [
        ("cards.compute", "matmul", "wrong values", "On card 1 (Pretended discrete card), a matrix product is wrong"),
        ("cards.copy", "to", "wrong copy between cards", "to card 1 (Pretended discrete card), a copy is wrong in 1 "),
        ("collective.all_reduce", "all_reduce", "wrong collective", "On rank 1, all_reduce with SUM is wrong"),
        ("collective.broadcast", "broadcast", "wrong collective", "On rank 1, a broadcast from rank 0"),
        ("collective.reduce", "reduce", "wrong collective", "On rank 1, reduce is wrong"),
        ("collective.all_gather", "all_gather_into_tensor", "wrong collective", "On rank 1, all_gather"),
        ("collective.reduce_scatter", "reduce_scatter_tensor", "wrong collective", "On rank 1, reduce_scatter"),
        ("collective.all_to_all", "all_to_all_single", "wrong collective", "On rank 1, all_to_all"),
        ("collective.send_recv", "batch_isend_irecv", "wrong collective", "On rank 1, what rank 0 sent is wrong"),
        ("ddp", "ddp", "wrong DDP step", "in step 2, the gradient of 0.weight is 1% off"),
    ],
)
def test_each_check_finds_its_fault(measure, name, spoilt, title, detail):
    cell = measure(name, f"spoil {spoilt}")
    assert (cell.status, title_of(cell)) == ("mismatch", f"{name}: {title}")
    assert detail in cell.detail


@pytest.mark.end_to_end
def test_a_script_starts_its_own_ranks_and_shows_the_fault(measure, tmp_path):
    cell = measure("collective.reduce", "spoil reduce", "int64")
    assert "pytest_amdgpu" not in cell.script
    (tmp_path / "script.py").write_text(cell.script, encoding="utf-8")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert cell.detail.partition(".\n")[0] in done.stderr


def test_the_script_of_a_copy_stands_alone(measure, monkeypatch):
    script = measure("cards.copy", "spoil to").script
    monkeypatch.setitem(sys.modules, "several_cards", sys)  # the real one would patch this process's torch
    exec(script, {})
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: target)
    with pytest.raises(AssertionError, match="a copy into a slice is wrong"):
        exec(script, {})


def test_a_card_that_kills_the_process_is_named(measure):
    cell = measure("cards.compute", "abort matmul")
    assert (cell.status, cell.cases) == ("crash", {"pass": 1, "crash": 1})
    assert "on card 1" in cell.detail
    assert 'compute(torch.device("cpu:1"), torch.float32)' in cell.script


def test_a_hang_is_a_timeout_that_leaves_no_process(measure, ranks, monkeypatch):
    assert measure("collective.broadcast").status == "pass"
    pids = [worker._started.pid for worker in ranks._workers]
    monkeypatch.setattr(ranks_module, "_COLLECTIVE_PATIENCE", 1 / 60)
    cell = measure("collective.broadcast", "hang broadcast")
    assert (cell.status, title_of(cell)) == ("timeout", "collective.broadcast: hangs")
    assert [is_running(pid) for pid in pids] == [False, False]


def test_a_group_that_dies_as_it_forms_is_started_once(device, fault):
    fault.write_text("abort all_reduce")
    with closing(Ranks()) as ranks:
        first = measure_cell(CellKey("multi_gpu", "ddp", "float32", "training"), device, ranks)
        fault.write_text("")
        second = measure_cell(CellKey("multi_gpu", "collective.reduce", "float32", "forward"), device, ranks)
    assert (first.cases, second.cases) == ({"crash": 1}, {"crash": 1})  # the peer's broken connection is no finding
    assert "SIGABRT" in second.detail
    assert "did not form" in second.detail


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_product_may_be_off_by_a_last_bit_as_on_gfx11_but_not_by_a_term(monkeypatch, dtype):
    def multiply(error):
        def product(x, y):
            exact = torch.matmul(x, y)
            return error(exact) if x.dtype == dtype else exact

        monkeypatch.setattr(torch.Tensor, "__matmul__", product)
        return transfers.compute(torch.device("cpu"), dtype)

    assert not multiply(lambda exact: torch.nextafter(exact, torch.zeros_like(exact)) - 2**-22)
    assert "a matrix product is wrong" in multiply(lambda exact: exact + (exact == exact.max()))


def test_a_refusal_by_rccl_is_an_error(device, fault, monkeypatch):
    refusal = raised(Rocm(), RuntimeError("HIP error: operation not supported"))
    facts = Outcome(status=None, metrics={"cards": [0, 1], "library": "nccl"})
    monkeypatch.setattr(device.supervisor, "run", lambda task: TaskResult([facts]))
    monkeypatch.setattr(Ranks, "_start", lambda *_: [refusal])
    assert (refusal.status, Ranks().measure(device, "all_reduce", "float32")[-1].status) == ("unsupported", "error")


def test_one_card_is_not_applicable():
    backend = Cpu()
    backend.device = backend.open(0)
    context = Context(backend)
    steps = [
        *plans.plan_compute(context, 0, "float32"),
        *plans.plan_copies(context, 0, "float32"),
        *plans.plan_survey(context, 0, "ddp", "float32", 60),
    ]
    assert [step.run().status for step in steps] == ["not_applicable"] * 3


def test_an_integrated_gpu_must_compute_but_joins_no_group():
    class Desktop(Cpu):
        def describe(self):
            own = [DeviceInfo(index, "Radeon", vendor="AMD", integrated=index == 0) for index in range(3)]
            return [*own, DeviceInfo(3, "Arc", vendor="Intel")]

    cards = Gpus(Desktop(), chosen=1)
    assert ([card.index for card in cards.visible], [card.index for card in cards.team]) == ([0, 1, 2], [1, 2])
    assert [note.rpartition(": ")[2] for note in cards.left_out(cards.team)] == ["card 0 (Radeon).", "card 3 (Arc)."]


@pytest.mark.parametrize(
    ("adapter", "built", "check", "expected"),
    [
        (Rocm, ["nccl", "gloo"], "send_recv", "nccl"),
        (Rocm, ["gloo"], "ddp", "gloo"),
        (Rocm, ["gloo"], "send_recv", "unsupported"),
        (Rocm, [], "ddp", "unsupported"),
        (Simulated, ["gloo"], "ddp", "unsupported"),
    ],
)
def test_the_library_is_the_best_that_torch_has(monkeypatch, adapter, built, check, expected):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: bool(built))
    monkeypatch.setattr(torch.distributed, "is_backend_available", built.__contains__)
    backend = adapter()
    backend.device = torch.device("cuda" if adapter is Rocm else "meta")
    try:
        found = library_for(backend, check)
    except NotImplementedError as error:
        found = raised(backend, error).status
    assert found == expected
