"""Each fault that the workload suites are for is caught, and named."""

import dataclasses
import gc
import gzip
import importlib
import json
import pickle
import re
import struct
import sys
import types

import numpy
import pytest
import torch

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.checks.leaks import window_growth
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.results.speeds import compare_speeds
from pytest_amdgpu.suites.protocol import Choices, recipes_of
from pytest_amdgpu.suites.test_fp16 import HALF_PROBES
from pytest_amdgpu.suites.workloads import datasets
from pytest_amdgpu.suites.workloads.runner import Runner
from pytest_amdgpu.suites.workloads.tasks import capabilities, fp16, memory
from pytest_amdgpu.suites.workloads.tasks.export import nodes_on_the_cpu, plan_torchscript
from pytest_amdgpu.suites.workloads.tasks.fallback import plan_optimizer
from pytest_amdgpu.suites.workloads.tasks.half_probes import PROBES
from pytest_amdgpu.suites.workloads.workload import workload

pytestmark = pytest.mark.end_to_end

CHOICES = Choices(depth="quick", max_batch=True)
PLANTER = """
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.process.steps import Step, Task

class Plant(Task, frozen=True):
    faults: str

    def plan(self, context):
        open_device(self.faults)
        yield Step(lambda: Outcome(status="pass"))
"""


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planter")
    (folder / "planter.py").write_text(PLANTER)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTEST_AMDGPU_SIM_FAULTS", "")
        patch.setenv("OMP_NUM_THREADS", "1")
        found = Device.detect(Open("sim", None, False), 60, ["torch._dynamo"])
        importlib.import_module("planter")
    yield found
    found.close()


@pytest.fixture
def measure(device):
    def measure(cell_id, faults="", choices=CHOICES):
        device.supervisor.worker.discard()
        device.supervisor.run(sys.modules["planter"].Plant(faults))
        key = CellKey.parse(cell_id)
        return recipes_of(key.suite, choices)[key].measure(key, device)

    return measure


@pytest.mark.parametrize("signal", ["silent", "warning", "stderr"])
def test_a_fallback_is_placed_in_its_phase_and_module(measure, signal):
    faults = f"fall_back={signal}@native_layer_norm_backward"
    assert measure("fallback/gpt/float32/forward", faults).placement == "device"
    cell = measure("fallback/gpt/float32/backward", faults)
    assert (cell.status, cell.fallback_ops) == ("pass", ["aten::native_layer_norm_backward"])
    sites = {site["module"]: site["calls"] for site in cell.metrics["fallbacks"]}
    assert sites == {"blocks.0.norm": 1, "blocks.0.mlp.0": 1, "head.0": 1}
    assert 0 < cell.metrics["fallback_share"] < 1


@pytest.mark.parametrize(
    ("cell", "faults", "status", "advice"),
    [
        ("optim.Adam/float32/optimizer", "fall_back@lerp", "pass", "lerp_"),
        ("optim.SGD.fused/float32/optimizer", "fall_back@_fused_sgd", "pass", "fused=False"),
        ("mnist/float32/inference", "raise@relu if inference", "error", None),
        ("lstm/float32/forward", "fall_back@_thnn_fused_lstm_cell", "pass", "loop of linear"),
        ("lstm/float32/forward", "fall_back@_thnn_fused_lstm_cell; raise@tanh", "pass", None),
        ("optim.RMSprop/float32/optimizer", "scale=1.1@addcdiv", "mismatch", None),
    ],
)
def test_a_workaround_is_given_only_if_it_works(measure, cell, faults, status, advice):
    found = measure(f"fallback/{cell}", faults)
    assert found.status == status
    assert advice in found.metrics["workaround"] if advice else "workaround" not in found.metrics


@pytest.mark.parametrize(
    ("cell", "faults", "words"),
    [
        ("accumulate.sum/float16/forward", "half_accumulator@sum", ["Accumulates in half precision"]),
        ("accumulate.matmul/bfloat16/forward", "half_accumulator@mm", ["Accumulates in half precision"]),
        ("accumulate.linear/float16/forward", "half_accumulator@addmm", ["Accumulates in half precision"]),
        ("overflow.to_infinity/float16/forward", "clamp_inf@mul", ["does not give infinity"]),
        ("image.decode/float16/forward", "zeros@native_group_norm if dtype=float16", ["It is constant"]),
        ("gpt/float16/inference", "scale=1.01@gelu", ["aten::gelu in blocks.0.mlp.2"]),
        ("grad_scaler/float16/forward", "skip_update@_amp_foreach*", ["the weights and the scale"]),
        ("cifar_cnn/float32/training", "zeros@convolution_backward", ["gets no gradient", "convolution_backward in 4"]),
        ("vit.autocast/float16/training", "spoil_last@native_layer_norm_backward", ["layer_norm_backward in head.0"]),
        ("cifar_cnn/float32/training", "skip_update@native_batch_norm", ["the buffer 1.running_mean"]),
        ("cifar_cnn/float32/training", "scale=1.01@addcdiv", ["the update of 0.weight"]),
    ],
)
def test_wrong_arithmetic_is_named(measure, cell, faults, words):
    found = measure(f"fp16/{cell}", faults)
    assert found.status == "mismatch"
    assert [word for word in words if word not in found.detail] == []


def test_flushing_denormals_is_a_property(measure):
    cell = measure("fp16/denormals/float16/forward", "zeros@mm if dtype=float16")
    assert (cell.status, cell.metrics["flushes"]) == ("pass", {"copy": False, "elementwise": False, "matmul": True})


def test_every_probe_has_a_cell():
    assert set(HALF_PROBES) == {*PROBES, "denormals", "autocast"}


def test_an_overflow_is_blamed_on_its_module_though_the_output_is_finite():
    import torch

    from pytest_amdgpu.checks.overflow import first_overflow, recording_extents

    def extents(dtype):
        model, found = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(1, 1), torch.nn.Tanh()).to(dtype), {}
        torch.nn.init.constant_(model[1].weight, 300)
        with recording_extents(model, found):
            assert model(torch.full((1,), 300, dtype=dtype)).isfinite()
        return found

    assert first_overflow(extents(torch.float32), extents(torch.float16)).module == "1"
    assert first_overflow(extents(torch.float32), extents(torch.bfloat16)) is None


@pytest.mark.parametrize(
    ("faults", "counter", "rate", "words"),
    [
        ("leak_tensor=16384@_log_softmax", "device", 16384, "more of uint8[16384]"),
        ("leak_host=262144@_log_softmax", "host heap", 262144, "host heap by"),
    ],
)
def test_a_leak_is_found_and_measured(measure, faults, counter, rate, words):
    cell = measure("memory/mnist/float32/training", faults)
    assert cell.status == "leak"
    assert words in cell.detail
    assert cell.metrics["fixed shapes"]["growth_per_step"][counter] == pytest.approx(rate, rel=0.05)


def test_a_cache_that_levels_off_is_no_leak(measure):
    cell = measure("memory/mnist/float32/training", "leak_tensor=16384/40@_log_softmax")
    assert cell.status == "pass"
    assert any("levelled off" in note for note in cell.notes)


def test_passing_peaks_are_not_growth():
    assert window_growth(range(8), [5, 9, 5, 20, 5, 40, 5, 80]) == [0, 0, 0]


def test_the_largest_batch_is_found(measure):
    cell = measure("memory/mnist.max_batch/float32/training", f"out_of_memory={784 * (1000 + 128) + 128}@addmm")
    assert 940 <= cell.metrics["largest_batch"] <= 1000


def test_a_size_that_the_device_refuses_limits_the_batch_but_not_running_at_all_fails(measure):
    cell = measure("memory/mnist.max_batch/float32/training", "raise@addmm if length=1000")
    assert cell.status == "pass"
    assert 940 <= cell.metrics["largest_batch"] <= 1000
    assert "The parameter is incorrect" in cell.metrics["limited_by"]
    assert measure("memory/mnist.max_batch/float32/training", "raise@addmm").status == "error"


@pytest.mark.parametrize("name", ["Adadelta", "LBFGS"])
def test_an_update_stands_out_from_the_rounding_of_its_weights(measure, name):
    cell = f"fallback/optim.{name}/float32/optimizer"
    assert measure(cell, "scale=1.0000002@add if inplace").status == "pass"
    assert measure(cell, "scale=1.001@add if inplace").status == "mismatch"


def test_a_fused_optimizer_that_torch_lacks_for_the_device_is_no_failure(monkeypatch):
    class OnlyFusedElsewhere(torch.optim.SGD):
        def __init__(self, weights, fused=False, **options):
            # torch's own check, which refuses integers in the same words as a device.
            super().__init__([torch.zeros(2, dtype=torch.int32)] if fused else weights, fused=fused, **options)
            if fused:
                self.param_groups[0]["params"][0].grad = torch.zeros(2, dtype=torch.int32)

    monkeypatch.setattr(torch.optim, "SGD", OnlyFusedElsewhere)
    backend = Cpu()
    backend.device = backend.open(0)
    [step] = plan_optimizer(types.SimpleNamespace(backend=backend), "SGD", "fused")
    assert step.run().status == "not_applicable"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gradients_that_vanish_as_the_batch_is_learnt_are_not_wrong(measure, dtype):
    cell = measure(f"fp16/mnist.autocast/{dtype}/training", choices=Choices())
    assert cell.status == "pass"
    assert cell.metrics["loss"][-1] < 1e-3


def test_the_full_size_detection_head_learns_without_diverging():
    task = workload("detection", small=False)
    runner, batch = Runner(task, torch.device("cpu")), task.batch()
    losses = []
    for _ in range(4):
        losses.append(runner.forward(batch).item())
        runner.train(batch)
    assert losses == sorted(losses, reverse=True)


def test_queued_work_is_timed_and_a_synchronize_that_does_not_wait_is_named(measure):
    honest = measure("throughput/matmul/float32/inference", "queue=0.02@mm")
    assert honest.status == "pass"
    assert honest.metrics["step_seconds"] >= 0.02
    broken = measure("throughput/matmul/float32/inference", "queue_unfinished=0.2@mm")
    assert broken.detail.startswith("synchronize() returns before")
    assert broken.metrics["step_seconds"] >= 0.2


def test_wrong_results_are_not_passed_for_their_speed(measure):
    assert measure("throughput/matmul/float32/inference", "zeros@mm if length=9").status == "mismatch"


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_traced_model_is_compared_with_the_cpu(measure):
    assert measure("export/mnist.torchscript/float32/inference", "scale=1.01@addmm").status == "mismatch"


def test_a_torch_without_torchscript_is_no_fault_of_the_device(monkeypatch):
    monkeypatch.delattr(torch.jit, "trace", raising=False)
    outcomes = [step.run() for step in plan_torchscript(None, workload("mnist", small=True))]
    assert [outcome.status for outcome in outcomes if outcome.status] == ["not_applicable"]


@pytest.fixture
def on_the_cpu():
    backend = Cpu()
    backend.device = backend.open(0)
    return Context(backend)


@pytest.mark.parametrize(
    ("name", "error", "status"),
    [
        ("torch.compile", RuntimeError("InvalidCxxCompiler: No working C++ compiler found in cpp.cxx"), "unsupported"),
        ("torch.compile", RuntimeError("Compiler: cl is not found."), "unsupported"),
        ("torch.compile", RuntimeError("Cannot find a working triton installation."), "unsupported"),
        ("torch.compile", RuntimeError("Cannot access storage of OpaqueTensorImpl"), "unsupported"),
        ("pinned_memory", RuntimeError("CUDA error: CUDA driver version is insufficient"), "unsupported"),
        ("torch.compile", KeyError("cpu"), "unsupported"),
        ("torch.compile", KeyError("buf0"), "error"),
        ("torch.distributed", RuntimeError("NCCL error: unhandled system error"), "error"),
        ("pinned_memory", RuntimeError("Cannot access accelerator device when none is available."), "unsupported"),
        ("pinned_memory", RuntimeError("HIP error: invalid argument"), "error"),
        ("checkpoint", RuntimeError("No backend type associated with device type cpu"), "error"),
    ],
)
def test_only_a_known_refusal_makes_a_capability_unsupported(on_the_cpu, monkeypatch, name, error, status):
    def refuse(device, small):
        raise error

    monkeypatch.setitem(capabilities._CHECKS, name, refuse)
    [outcome] = [step.run() for step in capabilities.plan(on_the_cpu, name, True)]
    assert (outcome.status, outcome.code) == (status, "raised" if status == "error" else "unsupported")


def test_a_sound_device_only_lacks_capabilities_and_a_broken_one_fails_them(measure):
    cells = {key.name: key.id for key in recipes_of("export", CHOICES)}
    assert [measure(cells[name]).status for name in ("torch.distributed", "pinned_memory")] == ["unsupported", "pass"]
    assert measure(cells["checkpoint"], "raise@addmm").status == "error"


def test_a_workloads_leak_is_traced_to_its_line(on_the_cpu, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)  # for the rest of this process
    monkeypatch.setattr("pytest_amdgpu.checks.leaks.LEAST_ROUNDS", 1)
    monkeypatch.setattr("pytest_amdgpu.checks.leaks._MOST_SAMPLES", 4)
    kept, task = [], workload("mnist", small=True)
    leaky = dataclasses.replace(task, loss=lambda *pair: kept.append(task.loss(*pair)) or kept[-1])
    outcome = next(memory.plan_growth(on_the_cpu, leaky, True)).run()
    assert (outcome.status, outcome.code) == ("leak", "memory_grows")
    assert re.search(r"16 more tensors in 16 steps, such as float32\[\] .* made at workload.py:\d+", outcome.detail)


def test_a_workloads_overflow_is_named(on_the_cpu):
    def loud():
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 2), torch.nn.Tanh())
        torch.nn.init.constant_(model[1].weight, 60000)
        return model

    task = dataclasses.replace(workload("mnist", small=True), make_model=loud)
    [outcome] = [step.run() for step in fp16.plan_inference(on_the_cpu, task, "float16", False)]
    assert (outcome.code, outcome.metrics["first_wrong_module"]) == ("overflow", "1")


def test_a_difference_counts_only_beyond_the_noise():
    assert compare_speeds([2.0, 2.1, 2.2], [1.0, 1.05, 1.1]) == (2, "faster")
    assert compare_speeds([1.0, 1.1], [2.0, 2.2])[1] == "slower"
    assert compare_speeds([2.0, 2.1, 2.2], [1.0, 1.05, 2.05])[1] == "no difference beyond the noise"


def test_nodes_that_the_provider_left_to_the_cpu_are_counted():
    def event(name, provider):
        return {"name": f"{name}_kernel_time", "args": {"op_name": name, "provider": f"{provider}ExecutionProvider"}}

    events = [{"name": "model_run", "args": {}}, event("Conv", "Dml"), event("Resize", "CPU"), event("Resize", "CPU")]
    assert nodes_on_the_cpu(events) == {"Resize": 2}


def test_throughput_goes_through_pytest_benchmark(pytester, run_pytest, read_matrix):
    args = ("--amd-backend=sim", "--amd-suite=throughput", "--amd-ops=matmul", "--amd-dtypes=fp32", "--amd-depth=quick")
    variant = "--amd-variant=PYTEST_AMDGPU_SIM_FAULTS=queue=0.2@mm"
    result = run_pytest(
        *args, "--benchmark-json=times.json", "--benchmark-save=before", variant, faults="queue=0.05@mm"
    )
    [cell], [timed] = read_matrix()["cells"], json.loads((pytester.path / "times.json").read_text())["benchmarks"]
    assert result.ret == 0
    assert timed["stats"]["median"] == pytest.approx(cell["metrics"]["step_seconds"])
    assert [found["verdict"] for found in cell["metrics"]["variants"].values()] == ["slower"]

    doubled = run_pytest(*args, "--benchmark-compare", "--benchmark-compare-fail=min:25%", faults="queue=0.1@mm")
    assert doubled.ret == 1
    assert (
        "throughput/matmul/float32/inference] (0001_before) - Field 'min' has failed"
        in doubled.stderr.str() + doubled.stdout.str()
    )

    assert run_pytest(*args, "-n2", faults="queue=0.05@mm").ret == 0
    assert read_matrix()["cells"][0]["metrics"]["step_seconds"] >= 0.05
    assert run_pytest(*args, "-n1", "--benchmark-compare").ret == 1
    [cell] = read_matrix()["cells"]
    assert (cell["status"], cell["detail"][:18]) == ("not_run", "Timing is disabled")


def test_without_torchvision_only_its_cells_skip(pytester, run_pytest, read_matrix):
    pytester.makepyfile(torchvision="raise RuntimeError('operator torchvision::nms does not exist')")
    args = ("--amd-backend=cpu", "--amd-suite=fallback", "--amd-ops=matmul,resnet18", "--amd-depth=quick")
    run_pytest(*args).assert_outcomes(passed=1, skipped=1)
    assert "shrunk" in read_matrix()["cells"][0]["notes"][0]


def test_real_data_is_read_as_it_is_distributed(tmp_path):
    pixels = numpy.arange(3 * 3072, dtype=numpy.uint8)
    raw = tmp_path / "MNIST/raw"
    raw.mkdir(parents=True)
    (raw / "train-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">4I", 0x803, 2, 28, 28) + b"\xff" * 1568)
    )
    (raw / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2I", 0x801, 2) + b"\7\7"))
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": pixels.reshape(3, -1), "labels": [1, 2, 3]}, 4))
    images, labels = workload("mnist", True, str(tmp_path)).batch()
    assert (images.unique().tolist(), labels.unique().tolist()) == ([1.0], [7])
    assert datasets.load(tmp_path, "cifar")[1].tolist() == [1, 2, 3]
    (tmp_path / "data_batch_1.bin").write_bytes(b"\5" + bytes(3072))
    assert datasets.load(tmp_path, "cifar")[1].tolist() == [5]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", b"", "holds neither MNIST"),
        ("data_batch_1.bin", bytes(100), "cannot read"),
        ("data_batch_1", pickle.dumps(dataclasses.field), "refers to dataclasses.field"),
        ("train-images-idx3-ubyte", b"<html>", "not an IDX file"),
    ],
)
def test_bad_data_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=message):
        datasets.check_folder(tmp_path)
