"""The kernels suite: its shapes, its references, and what it says of broken devices."""

import json
import runpy

import pytest
import torch
from msgspec.structs import replace

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.backends.sim import Simulated, open_device
from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.outcomes import to_cell
from pytest_amdgpu.results.storage import read_matrix
from pytest_amdgpu.suites.kernels import attention_reference, calls, shapes, sizing, slowness
from pytest_amdgpu.suites.kernels.budgets import budget_for, setting_for
from pytest_amdgpu.suites.kernels.floor import Speed
from pytest_amdgpu.suites.kernels.layers import layers
from pytest_amdgpu.suites.kernels.setting import Setting
from pytest_amdgpu.suites.kernels.sizing import Work
from pytest_amdgpu.suites.kernels.tasks import RunLayer

UNTIMED = Setting(memory_bytes=2**32, on_host=True)
# So slow that no honest call of these tests comes near the limit, however busy the machine.
TIMED = replace(UNTIMED, speed=Speed(float32_flops=3e9, flops=3e9, bytes=1e9))
LINEAR = shapes.Linear(70, 192, 256, bias=True)
CONV3D = shapes.Convolution(1, 16, (5, 9, 9), 3, outputs=16)
SMALL = [
    (LINEAR, "addmm", "mm"),
    (shapes.Batched(2, 17, 64, 96), "bmm", "bmm"),
    (shapes.Attention(2, 2, 70, 40, group=2, causal=True), "bmm,*scaled_dot*", "bmm,*scaled_dot*"),
    (CONV3D, "convolution", "convolution_backward"),
    (shapes.Convolution(2, 6, (13, 17), 3, 10, 2, 1, channels_last=True), "convolution", "convolution_backward"),
    (shapes.Convolution(2, 8, (14, 14), 7, padding=3), "convolution", "convolution_backward"),
    (shapes.RowWise("layer_norm", 20, 96), "native_layer_norm", "native_layer_norm_backward"),
    (shapes.RowWise("softmax", 20, 77), "_softmax", "_softmax_backward_data"),
    (shapes.GroupNorm(2, 64, (5, 7)), "native_group_norm", "native_group_norm_backward"),
    (shapes.Upsampling(1, 8, (5, 7), "bilinear"), "upsample_bilinear2d", "upsample_bilinear2d_backward"),
    (shapes.Embedding(40, 100, 32), "index_select", "embedding_dense_backward"),
]


@pytest.fixture
def measure():
    """Gives the cell of some rungs on the simulated device, in this process. The fault stays until the test ends."""

    def run(*rungs, fault="", setting=UNTIMED, backend=None):
        backend = backend or Simulated()
        backend.device = backend.open(0)
        open_device(fault)
        steps = RunLayer(list(rungs), setting).plan(Context(backend))
        outcomes = [step.run() for step in steps if step.prepare() is not None]
        return to_cell(CellKey("kernels", "layer", rungs[-1].dtype, "forward"), outcomes)

    yield run
    open_device("")


@pytest.fixture
def quiet(monkeypatch):
    monkeypatch.setattr(slowness, "why_disturbed", lambda *_: "")


def assert_script_shows_it(cell, tmp_path, monkeypatch, fault):
    path = tmp_path / "script.py"
    path.write_text(cell.script)
    assert "pytest_amdgpu.suites.kernels" not in cell.script
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", fault)
    with pytest.raises(AssertionError):
        runpy.run_path(str(path))
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", "")
    runpy.run_path(str(path))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("shape", "forward_kernel", "backward_kernel"), SMALL, ids=[row[0].op for row in SMALL])
def test_each_kind_of_layer_passes_until_a_few_elements_are_wrong(
    measure, shape, forward_kernel, backward_kernel, backward
):
    for dtype in ("float32", "bfloat16"):
        work = Work(shape, dtype, backward)
        assert measure(work).status == "pass"
        broken = measure(work, fault=f"spoil_tile=4@{backward_kernel if backward else forward_kernel}")
        assert [problem.code for problem in broken.problems] == ["wrong_values"]


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("unwritten@addmm", "unwritten_output"),
        ("uncleared@addmm", "unwritten_output"),
        ("race@addmm", "not_repeatable"),
        ("spoil_tile=8@addmm", "wrong_values"),
        ("scale=1.03@addmm", "wrong_values"),
        ("scale=inf@addmm", "wrong_non_finite"),
        ("wrong_shape@addmm", "wrong_shape"),
        ("wrong_dtype@addmm", "wrong_dtype"),
    ],
)
def test_a_fault_is_named_and_its_script_shows_it(measure, tmp_path, monkeypatch, fault, code):
    cell = measure(Work(LINEAR, "bfloat16", False), fault=fault)
    assert [problem.code for problem in cell.problems] == [code]
    assert "aten::addmm" in cell.aten_ops
    assert_script_shows_it(cell, tmp_path, monkeypatch, fault)


def test_the_script_of_a_wrong_gradient_shows_it(measure, tmp_path, monkeypatch):
    fault = "spoil_tile=1@convolution_backward"
    assert_script_shows_it(measure(Work(CONV3D, "float32", True), fault=fault), tmp_path, monkeypatch, fault)


def test_runs_that_differ_only_by_rounding_are_no_race(measure, monkeypatch):
    orders = iter(range(100))

    def in_another_order(x, weight, bias):
        shift = next(orders)
        return calls.linear(x.roll(shift, 1), weight.roll(shift, 1), bias)

    monkeypatch.setitem(
        calls.FUNCTIONS, "linear", lambda x, *rest: (calls.linear if x.is_cpu else in_another_order)(x, *rest)
    )
    assert measure(Work(LINEAR, "float32", False)).status == "pass"


@pytest.mark.parametrize(
    "shape", [shapes.Attention(2, 2, 70, 8, group=3, causal=True), shapes.Attention(1, 2, 45, 8, 77)]
)
def test_the_cheap_reference_of_attention_is_the_whole_one(shape):
    operands = [calls.make_tensor(n, torch.float64, **calls.recipe_of(x)) for n, x in enumerate(shape.operands())]
    for upstream in (None, calls.make_tensor(3, torch.float64, **calls.recipe_of(shape.upstream()))):
        whole = calls.evaluate(calls.function_of(shape), operands, upstream)
        cheap = attention_reference.results(*(x.clone() for x in operands), upstream=upstream, causal=shape.causal)
        torch.testing.assert_close(cheap, [result.float() for result in whole])


def test_the_cpu_says_which_gradients_it_sums_too_coarsely_to_compare(measure):
    cell = measure(Work(shapes.RowWise("layer_norm", 4000, 128), "bfloat16", True), backend=Cpu())
    assert cell.status == "pass"
    assert "not compared" in cell.notes[0]


def test_a_slow_kernel_is_named_with_the_setting_that_helps(measure, quiet, monkeypatch, tmp_path):
    monkeypatch.setattr("pytest_amdgpu.numerics.limits.SLOW_MOVING", 1)
    monkeypatch.setattr("pytest_amdgpu.numerics.limits.LEAST_SLOW_SECONDS", 0.25)
    fault = "stall=0.3@convolution if dtype=float16"
    cell = measure(Work(CONV3D, "float16", False), fault=fault, setting=TIMED)
    assert (cell.status, cell.problems[0].code) == ("slow", "too_slow")
    assert cell.metrics["workaround"].startswith("Compute it in float32")
    assert cell.metrics["share_of_floor"] < 0.01
    assert torch.backends.cudnn.enabled
    assert_script_shows_it(cell, tmp_path, monkeypatch, fault)


def test_a_long_search_is_told_apart_and_is_not_slow(measure, quiet, monkeypatch):
    monkeypatch.setattr("pytest_amdgpu.backends.sim.effects._compiled", set())
    monkeypatch.setattr("pytest_amdgpu.numerics.limits.LEAST_SLOW_SECONDS", 0.4)
    cell = measure(Work(LINEAR, "float32", False), fault="compile=0.8@addmm", setting=TIMED)
    assert cell.status == "pass"
    assert cell.metrics["search_seconds"] > 0.4 > cell.metrics["seconds"]


@pytest.mark.parametrize("why", ["xdist", "processor", "busy"])
def test_times_give_no_verdict_where_they_mean_nothing(measure, monkeypatch, why):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    if why == "xdist":
        monkeypatch.setenv("PYTEST_XDIST_WORKER", "gw0")
    monkeypatch.setattr(slowness, "why_disturbed", lambda *_: "the machine is busy" if why == "busy" else "")
    info = DeviceInfo(0, "", "software" if why == "processor" else "simulated", software=True)
    setting = replace(setting_for(info), speed=Speed(1e12, 1e12, 1e12))
    cell = measure(Work(LINEAR, "float32", False), fault="stall=0.03@addmm", setting=setting)
    assert cell.status == "pass"
    assert any("no verdict" in note and why in note for note in cell.notes)


def test_a_device_that_has_lost_its_speed_is_disturbed():
    cpu = Cpu()
    cpu.device = cpu.open(0)
    assert slowness.why_disturbed(Context(cpu), Speed(1e16, 1e16, 1e16), 2**20)


def test_a_larger_call_is_left_out_after_a_very_slow_one(measure):
    small, large = Work(LINEAR, "float32", False), Work(replace(LINEAR, rows=7000), "float32", False)
    cell = measure(small, large, fault="stall=0.05@addmm")
    assert cell.metrics["shape"] == str(LINEAR)
    assert "rows from 7000 to 70" in cell.notes[0]


def planned(name, dtype, setting):
    layer = layers()[name]
    return sizing.fitted(Work(layer.shape, dtype, False), budget_for(layer, False, "standard", setting))


def test_the_reported_sizes_are_kept_on_one_core():
    assert planned("linear.qwen3_4b.up_prefill", "bfloat16", UNTIMED) == (
        Work(shapes.Linear(546, 2560, 9728), "bfloat16", False),
        [],
    )
    work, notes = planned("conv3d.hunyuan_video_vae.resnet_128", "float16", UNTIMED)
    assert (work.shape.inputs, work.shape.outputs) == (128, 128)
    assert work.shape.elements() > 2**22
    assert notes[-1].startswith("Shrunk to save time: space from")


def test_the_reported_conv3d_is_slow_and_a_small_honest_gpu_is_not():
    work = Work(shapes.Convolution(1, 128, (67, 258, 258), 3, outputs=128), "float16", False)
    assert slowness.slow_beyond(work, Speed(25e12, 100e12, 800e9)) < 44.5 / 5  # as in pytorch/pytorch#146998
    assert slowness.slow_beyond(work, Speed(0.4e12, 0.7e12, 40e9)) > 44.5 * 5


@pytest.mark.parametrize("gigabytes", [0.5, 8])
def test_every_layer_fits_a_quarter_of_the_memory_and_says_so(gigabytes, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    memory = int(gigabytes * 2**30)
    setting = replace(setting_for(DeviceInfo(0, "", memory_bytes=memory)), speed=Speed(1e13, 1e13, 1e11))
    for name, layer in layers().items():
        work, notes = planned(name, "float32", setting)
        assert work.memory_bytes <= memory / 4
        is_too_large = Work(layer.shape, "float32", False).memory_bytes > memory / 4
        assert is_too_large == any("quarter of the device's memory" in note for note in notes)


def convolutions_on(arch, rate, **variables):
    """The calls that each convolution is planned with, smallest first, and its notes."""
    info = DeviceInfo(0, "", vendor="AMD", arch=arch, memory_bytes=2**35, settings=variables)
    setting = replace(setting_for(info), speed=rate and Speed(rate, rate, 1e11))
    for layer in (layer for layer in layers().values() if isinstance(layer.shape, shapes.Convolution)):
        for backward in (False, True):
            budget = budget_for(layer, backward, "full", setting)
            work, notes = sizing.fitted(Work(layer.shape, "float16", backward), budget)
            yield sizing.rungs(work, budget), notes


@pytest.mark.parametrize(("rate", "naive_rate"), [(6e13, 25e9), (1.5e13, 25e9), (4e11, 4e8), (None, 4e8)])
def test_no_search_launches_a_naive_convolution_that_would_trip_a_radeons_watchdog(rate, naive_rate):
    searched = list(convolutions_on("gfx1100", rate))
    assert max(calls[-1].shape.flops() for calls, _ in searched) / naive_rate < 1
    assert any("MIOPEN_FIND_MODE=FAST" in note for _, notes in searched for note in notes)
    unsearched = convolutions_on("gfx1100", rate, MIOPEN_FIND_MODE="2")
    assert max(calls[0].shape.flops() for calls, _ in unsearched) / naive_rate < 1  # it may be the kernel in use


@pytest.mark.parametrize(("arch", "variables"), [("gfx942", {}), ("gfx1100", {"MIOPEN_FIND_MODE": "fast"})])
def test_convolutions_keep_their_size_where_no_search_can_reset_the_gpu(arch, variables):
    assert max(calls[-1].shape.flops() for calls, _ in convolutions_on(arch, 6e13, **variables)) > 1e11


def test_a_run_gives_one_finding_for_each_fault(run_pytest, pytester):
    faults = "uncleared@mm if dtype=bfloat16 and size=2048; abort@_softmax if dtype=bfloat16"
    chosen = "(expert_up or router or routing) and forward and not /float16"
    arguments = "--amd-backend=sim", "--amd-suite=kernels", "-k", chosen
    run_pytest(*arguments, faults=faults).assert_outcomes(passed=3, failed=3)
    path = pytester.path / "amd-report" / "matrix.json"
    found = findings(read_matrix(path))
    assert [finding.title for finding in found] == [
        "mm: leaves some of its output unwritten for the sizes of real models in bfloat16",
        "softmax: crashes the process for the sizes of real models in bfloat16",
    ]
    assert all("def make_tensor" in finding.example.script for finding in found)
    passing = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["status"] == "pass"]
    assert all(cell["metrics"]["floor_seconds"] > 0 for cell in passing)
