"""Every way in gives the same verdict: each fails every kind of planted fault, and passes a conforming device."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_amdgpu.api.amd import Amd
from pytest_amdgpu.api.record import CheckFailed
from pytest_amdgpu.backends.sim import Simulated, effects, kernels, open_device
from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.program.call_log import CallLog
from pytest_amdgpu.program.each_call import EachCall, Thread
from pytest_amdgpu.program.interception import resumed
from pytest_amdgpu.suites.compiling import trial as compiling
from pytest_amdgpu.suites.compiling.program import Program
from pytest_amdgpu.suites.kernels import shapes
from pytest_amdgpu.suites.kernels.setting import Setting
from pytest_amdgpu.suites.kernels.sizing import Work
from pytest_amdgpu.suites.kernels.tasks import RunLayer
from pytest_amdgpu.suites.named_models import MatchCpu
from pytest_amdgpu.suites.ops.case import from_tensors
from pytest_amdgpu.suites.ops.entries import entries
from pytest_amdgpu.suites.ops.verdict import Trial

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = 1e-4
"""Scales gradients down to where float16's denormals begin, as a mean over a batch does."""


@dataclass(frozen=True)
class Subject:
    """One computation, in the form that each way in takes."""

    op: str
    function: Callable
    inputs: Callable
    block: str = ""
    layer: shapes.Shape | None = None
    backward: bool = False
    dtype: str = "float32"

    def tensors(self):
        torch.manual_seed(0)
        return [x.to(getattr(torch, self.dtype)) for x in self.inputs()]


LINEAR = Subject(
    "nn.functional.linear",
    functional.linear,
    lambda: [torch.randn(256, 16), torch.randn(1024, 16) / 4, torch.randn(1024)],
    "out = F.linear(x.flatten(0, 1), gate, gate[:, 0])",
    shapes.Linear(256, 32, 1024, bias=True),
)
MASKED = Subject(
    "log_softmax",
    lambda x: x.log_softmax(-1),
    lambda: [torch.randn(8, 8).masked_fill(torch.arange(8) > 5, -torch.inf)],
    "out = x.masked_fill(x > 1, -torch.inf).log_softmax(-1)",
)
LAYER_NORM = Subject(
    "nn.functional.layer_norm",
    lambda x: functional.layer_norm(x, x.shape[-1:]) * SMALL,
    lambda: [torch.randn(16, 64)],
    f"out = F.layer_norm(x, x.shape[-1:]) * {SMALL}",
    shapes.RowWise("layer_norm", 20, 96),
    backward=True,
    dtype="float16",
)
ATTENTION = Subject(
    "nn.functional.scaled_dot_product_attention",
    lambda *operands: functional.scaled_dot_product_attention(*operands) * SMALL,
    lambda: list(torch.randn(3, 1, 2, 16, 16)),
    f"out = F.scaled_dot_product_attention(q, k, k) * {SMALL}",
    shapes.Attention(2, 2, 70, 40),
    backward=True,
    dtype="float16",
)
MODE = Subject("mode", lambda x: tuple(x.mode(-1)), lambda: [torch.tensor([[1.0, 1, 2, 2, 3], [5, 4, 5, 4, 6]])])
HALF, BFLOAT = replace(LINEAR, dtype="float16"), replace(LINEAR, dtype="bfloat16")
FAULTS = {
    "1% in float32": (LINEAR, "scale=1.01@addmm"),
    "3% in float16": (HALF, "scale=1.03@addmm"),
    "NaN for -inf": (MASKED, "for_minus_infinity=nan@_log_softmax"),
    "inf for -inf": (MASKED, "for_minus_infinity=inf@_log_softmax"),
    "one element in float16": (HALF, "spoil_tile=1@addmm"),
    "a few elements in bfloat16": (BFLOAT, "spoil_tile=4@addmm"),
    "dtype": (HALF, "wrong_dtype@addmm"),
    "shape": (HALF, "wrong_shape@addmm"),
    "changed input": (HALF, "clobber_input@addmm"),
    "small gradients of layer norm": (LAYER_NORM, "scale=1.03@native_layer_norm_backward"),
    "small gradients of attention": (ATTENTION, "scale=1.03@*scaled_dot_product*_backward"),
}


class Model(nn.Module):
    def __init__(self, subject):
        super().__init__()
        self.subject, self.operands = subject, nn.ParameterList(subject.tensors())

    def forward(self, _batch):
        result = self.subject.function(*self.operands)
        # The model checks divide their upstream gradient by as much, so every way in meets gradients of one size.
        return result * result.numel() ** 0.5 if self.subject.backward else result


def failures(outcomes):
    assert any(outcome.status for outcome in outcomes)
    assert {outcome.status for outcome in outcomes} <= {None, "pass", "mismatch"}, outcomes
    return [outcome.detail for outcome in outcomes if outcome.status == "mismatch"]


def run_steps(steps):
    return failures([step.run() for step in steps if not step.advisory and step.prepare() is not None])


def raised_by(check, *arguments):
    try:
        check(*arguments)
    except CheckFailed as failure:
        return [str(failure)]
    return []


def ops_suite(backend, subject):
    tensors = [x.requires_grad_(subject.backward) for x in subject.tensors()]
    entry = entries()[subject.op]
    # The suite's upstream gradients are always near one, and its allowance for attention's backward relies on that.
    if subject not in (MODE, ATTENTION):
        entry = replace(entry, function=subject.function)
    trial = Trial(entry, replace(from_tensors(tuple(tensors), {}, False), backward=subject.backward))
    assert trial.prepare(), trial.rejection
    return failures([trial.run(backend)])


def kernels_suite(backend, subject):
    if subject.layer is None:
        pytest.skip("Its layers have no ties and only finite results, so any NaN or infinity fails.")
    task = RunLayer([Work(subject.layer, subject.dtype, subject.backward)], Setting(memory_bytes=2**32, on_host=True))
    return run_steps(task.plan(Context(backend)))


def compile_suite(backend, subject):
    if not subject.block:
        pytest.skip("Its blocks have no op that may break a tie either way.")
    sizes = (2, 1024, 16) if subject.op == LINEAR.op else (2, 16, 64)
    trial = compiling.Trial(Program.of(subject.block), subject.dtype, subject.backward, (sizes,), compiling.EAGER)
    return failures([trial.judge(Context(backend))])


def check_op(backend, subject):
    if subject is MODE:
        pytest.skip("A custom op is opaque: only its reference says which results are right.")
    samples = [[x.requires_grad_(subject.backward) for x in subject.tensors()]]
    return raised_by(Amd(backend, None).check_op, subject.function, samples)


def assert_matches_cpu(backend, subject):
    return raised_by(Amd(backend, None).assert_matches_cpu, Model(subject), torch.zeros(1), subject.backward)


def assert_fp16_safe(backend, subject):
    if subject.backward:
        pytest.skip("It checks inference.")
    if subject is LINEAR:
        pytest.skip("It runs nothing in float32 on the device.")
    half = (lambda model: model.bfloat16()) if subject is BFLOAT else None
    model = Model(replace(subject, dtype="float32"))
    return raised_by(Amd(backend, None).assert_fp16_safe, model, torch.zeros(1), half)


def check_command(backend, subject):
    tensors = [x.to(backend.device).requires_grad_(subject.backward) for x in subject.tensors()]
    audience = Mock(backend=backend, open_log=partial(CallLog, Path.cwd(), 0))
    each_call = EachCall(audience, cpu_is_device=False, checks_values=True)
    with resumed(Thread()):
        result = subject.function(*tensors)
        if subject.backward:
            result.backward(torch.randn(result.shape).to(result))
    assert each_call.coverage().checked
    return [outcome.detail for outcome in each_call.wrong_ops()]


def model_command(backend, subject):
    workload = SimpleNamespace(model=lambda: Model(subject), batch=lambda: [torch.zeros(1)], batch_size=1)
    task = SimpleNamespace(dtype="float32", backward=subject.backward)  # which leaves the model's dtypes as they are
    with_own_batch = next(MatchCpu.plan_on(task, Context(backend), workload))
    return failures([with_own_batch.run()])


WAYS_IN = pytest.mark.parametrize(
    "way_in",
    [
        *(ops_suite, kernels_suite, compile_suite),
        *(check_op, assert_matches_cpu, assert_fp16_safe),
        *(check_command, model_command),
    ],
)


@pytest.fixture
def backend(monkeypatch, tmp_path):
    def for_minus_infinity(call, value):
        return call.run_then(lambda result: result.masked_fill(result.isneginf(), float(value)))

    monkeypatch.setitem(effects.EFFECTS, "for_minus_infinity", for_minus_infinity)
    monkeypatch.setattr("pytest_amdgpu.api.custom_op._FAMILIES", ("models",))  # the samples alone, which is quick
    monkeypatch.setattr("pytest_amdgpu.api.custom_op.smallest_failure", lambda _, trial, __: (trial, trial.run(sim)))
    monkeypatch.chdir(tmp_path)
    hooks, sim = list(kernels.hooks), Simulated()
    sim.device = open_device("", paths="rocm")
    yield sim
    kernels.hooks[:] = hooks
    open_device("", paths="")


@WAYS_IN
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(backend, way_in, fault):
    subject, planted = FAULTS[fault]
    open_device(planted, paths="rocm")
    assert way_in(backend, subject)


@WAYS_IN
@pytest.mark.parametrize(
    "subject", [LINEAR, HALF, BFLOAT, MASKED, LAYER_NORM, ATTENTION], ids=lambda each: f"{each.op}-{each.dtype}"
)
def test_a_conforming_device_passes(backend, way_in, subject, monkeypatch):
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_PATHS", "rocm")
    runpy.run_path(str(Path(__file__).parent / "rigs/conforming_gpu/conforming_gpu.py"))
    assert way_in(backend, subject) == []


@WAYS_IN
@pytest.mark.parametrize("is_valid", [True, False], ids=["another mode", "no mode"])
def test_a_tie_in_mode_may_fall_either_way(backend, way_in, is_valid):
    def choose(op, args, kwargs, run):
        result = run(args, kwargs)
        if op._opname == "mode":
            result[1].copy_(torch.tensor([2, 0] if is_valid else [4, 4]))
            result[0].copy_(args[0].gather(1, result[1][:, None])[:, 0])
        return result

    kernels.hooks.append(choose)
    assert bool(way_in(backend, MODE)) != is_valid


class MaskedClassifier(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return logits.masked_fill(torch.arange(8, device=x.device) >= 6, -torch.inf).log_softmax(-1)


def encoder():
    return nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)


@pytest.mark.parametrize(
    ("make", "shape", "dtype", "fault", "op"),
    [
        (partial(MaskedClassifier, 8, 8), (4, 8), torch.float32, "for_minus_infinity=nan", "_log_softmax"),
        (partial(MaskedClassifier, 8, 8), (4, 8), torch.float32, "for_minus_infinity=inf", "_log_softmax"),
        (partial(nn.Linear, 64, 4096), (512, 64), torch.float16, "spoil_tile=1", "addmm"),
        (partial(nn.Linear, 64, 4096), (512, 64), torch.float16, "spoil_tile=16", "addmm"),
        (partial(nn.Linear, 64, 4096), (512, 64), torch.bfloat16, "spoil_tile=256", "addmm"),
        (encoder, (16, 64, 64), torch.float16, "scale=1.03", "native_layer_norm_backward"),
        (encoder, (16, 64, 64), torch.float16, "scale=1.03", "_scaled_dot_product_flash_attention_backward"),
    ],
)
def test_a_small_fault_in_an_ordinary_layer_is_named(backend, make, shape, dtype, fault, op):
    torch.manual_seed(0)
    amd, model, batch = Amd(backend, None), make(), torch.randn(shape)
    open_device(f"{fault}@{op}", paths="rocm")
    if dtype == torch.float16 and op == "addmm":
        with pytest.raises(CheckFailed, match="aten::addmm"):
            amd.assert_fp16_safe(model, batch)
    with pytest.raises(CheckFailed, match=f"The first wrong op: aten::{op} "):
        amd.assert_matches_cpu(model.to(dtype), batch.to(dtype), backward="backward" in op)


PROGRAM = """
import torch

torch.manual_seed(0)
x = torch.randn(512, 64).cuda()
torch.nn.Linear(64, 1024).bfloat16().cuda()(x.bfloat16())
x.half() @ torch.randn(64, 1024).div(14).half().cuda()
x.sin(), x.erf(), x.cos(), x.tanh(), torch.full((4,), -torch.inf).cuda().neg()
"""


@pytest.mark.end_to_end
def test_the_check_command_names_every_fault_in_one_run(check):
    faults = "spoil_tile=16@addmm; spoil_last@mm; scale=1.01@sin; scale=-1@neg"
    faults += "; clobber_input@erf; wrong_dtype@cos; wrong_shape@tanh"
    result = check("train.py", source=PROGRAM, faults=faults)
    assert result.ret == 1
    for op in ("addmm", "mm", "sin", "erf", "cos", "tanh", "neg"):
        result.stdout.fnmatch_lines([f"*aten::{op} *"])
