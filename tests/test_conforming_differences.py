"""What a healthy GPU does differently from the CPU passes, and a fault in the same place still fails."""

import dataclasses
import math
import runpy
from pathlib import Path

import pytest
import torch

from benchmarks import in_process
from pytest_amdgpu.backends.sim import kernels, open_device
from pytest_amdgpu.backends.sim.call import tensors_in
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.suites.ops import cpu_bugs, tasks
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.entries import entries
from pytest_amdgpu.suites.ops.families import cases_for
from pytest_amdgpu.suites.ops.samples import Maker
from pytest_amdgpu.suites.ops.verdict import Trial

pytestmark = pytest.mark.filterwarnings("ignore")
F = "nn.functional."


@pytest.fixture(autouse=True)
def healthy_again():
    before = list(kernels.hooks)
    yield
    kernels.hooks[:] = before


@pytest.fixture
def conforming():
    runpy.run_path(str(Path(__file__).parent / "rigs/conforming_gpu/conforming_gpu.py"))


def first_failure(cell, *families):
    name, dtype, *backward = cell.split("/")
    return in_process.first_failure(OpCell(name, dtype, bool(backward), families))


def outcome_of(entry, case):
    trial = Trial(entry, case)
    assert trial.prepare()
    return trial.run(in_process.CONTEXT.backend)


def statuses(entry, backward, *families):
    seeds = tasks.seeds_for(OpCell(entry.name, "float32", backward))
    trials = [Trial(entry, case) for _, _, case in cases_for(seeds, families)]
    return {trial.run(in_process.CONTEXT.backend).status for trial in trials if trial.prepare() and not trial.is_random}


@pytest.mark.parametrize(
    ("cell", "family", "fault"),
    [
        (f"{F}instance_norm/float32", "opinfo", "skip_update@native_batch_norm"),  # momentum=0 still rewrites
        ("native_batch_norm/float32", "layout", "scale=1.001@native_batch_norm"),  # an exact mean, by luck
        ("sinc/float32/backward", "values", "scale=1.001@cos"),  # cos(1e-12) is 1, by luck
        ("logsumexp/float32/backward", "opinfo", "scale=1.001@mul"),  # it equals the largest input, by luck
        ("var/float32/backward", "shapes", "scale=1.001@mean"),  # of one element it is NaN or inf, by luck
        ("linalg.householder_product/float32/backward", "opinfo", "scale=1.001@linalg_householder_product"),
    ],
)
def test_the_cpus_exactness_is_not_asked_of_a_device(conforming, cell, family, fault):
    assert first_failure(cell, family) is None
    open_device(fault)
    assert first_failure(cell, family)


def test_one_unlucky_projection_is_no_fault(tmp_path):
    open_device(f"scale=1.01@linalg_qr if once={tmp_path / 'marker'}")
    assert first_failure("svd_lowrank/float32", "opinfo") is None
    assert (tmp_path / "marker").exists()
    open_device("scale=1.01@linalg_qr")
    assert first_failure("svd_lowrank/float32", "opinfo")


def test_a_gradient_may_start_from_a_mean_that_is_an_ulp_off():
    def next_mean(op, args, kwargs, run):
        result = run(args, kwargs)
        if op._opname == "_batch_norm_with_update":
            result[1].add_(ulps * 2**-14)
        return result

    kernels.hooks.append(next_mean)
    x = Operand(torch.tensor([[994.897216796875], [1003.9534912109375], [996.6253051757812]]), requires_grad=True)
    case = Case((x, *(Operand(torch.tensor([value])) for value in (6.16, 4.4, 8.76, 5.07)), 0.0, 1e-5), backward=True)
    found = {}
    for ulps in (-1, 1, 200):
        found[ulps] = outcome_of(entries()["_batch_norm_with_update"], case).status
    assert found == {-1: "pass", 1: "pass", 200: "mismatch"}


@pytest.mark.parametrize(
    ("name", "dtype", "backward", "shape", "dim", "low", "high"),
    [
        ("cumsum", torch.bfloat16, False, (2, 1024, 1), 1, -9, 9),
        ("cumsum", torch.float16, True, (9000, 2, 1), 0, -9, 9),
        ("cumsum", torch.bfloat16, True, (2, 20_000), 1, -9, 9),
        ("cumprod", torch.float16, False, (2, 11073), 1, 0.98, 1.02),
        ("logcumsumexp", torch.float32, True, (44032, 2, 1), 0, -9, 10_000),
    ],
)
def test_a_scan_may_accumulate_in_its_own_dtype(conforming, name, dtype, backward, shape, dim, low, high):
    new = Maker(dtype, backward)
    case = new.case(new(shape, low, high), dim)
    assert outcome_of(entries()[name], case).status == "pass"
    open_device(f"zeros@{name},_{name}")
    assert outcome_of(entries()[name], case).status == "mismatch"
    open_device(f"scale={1 + 20 * torch.finfo(dtype).eps + 1e-3}@{name},_{name}")
    assert first_failure(f"{name}/{short_name(dtype)}", "opinfo")


class FusedAttention(torch.autograd.Function):
    """Keeps only the output and the log-sum-exp, and works the rest out again in another order."""

    @staticmethod
    def forward(ctx, query, key, value):
        scores = query @ key.mT / math.sqrt(query.shape[-1])
        output = scores.softmax(-1) @ value
        ctx.save_for_backward(query, key, value, output, scores.logsumexp(-1, keepdim=True))
        return output

    @staticmethod
    def backward(ctx, upstream):
        query, key, value, output, total = ctx.saved_tensors
        scale = 1 / math.sqrt(query.shape[-1])
        shares = ((query * scale).flip(-1) @ key.flip(-1).mT - total).exp()
        scores = shares * (upstream @ value.mT - (upstream * output).sum(-1, keepdim=True)) * scale
        return scores @ key, scores.mT @ query, shares.mT @ upstream


@pytest.mark.parametrize("shift", [0, 1000])
def test_fused_attention_may_leave_ulps_of_the_terms_that_cancel(shift):
    def attention(*operands):
        if operands[0].is_cpu:
            return torch.softmax(operands[0] @ operands[1].mT / math.sqrt(8), -1) @ operands[2]
        return FusedAttention.apply(*operands)

    entry = dataclasses.replace(entries()[f"{F}scaled_dot_product_attention"], function=attention)
    new = Maker(torch.float32, True)
    case = new.case(new((4, 4, 3, 8), shift - 9, shift + 9), new((4, 4, 6, 8), -9, 9), new((4, 4, 6, 8), -9, 9))
    assert outcome_of(entry, case).status == "pass"
    open_device("scale=1.03@bmm")
    assert outcome_of(entry, case).status == "mismatch"


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", ["nn.RNN", "nn.LSTM"])
def test_a_librarys_recurrent_layer_may_be_as_far_off_as_cudnns(name, backward):
    def less_precise(op, args, kwargs, run):
        result = run(args, kwargs)
        if op._opname in ("tanh", "_thnn_fused_lstm_cell"):
            hidden = tensors_in(result)[0]
            hidden.add_(error * (hidden * 1e4).sin())
        return result

    kernels.hooks.append(less_precise)
    error = 4e-6
    assert statuses(entries()[name], backward, "models") == {"pass"}
    error = 5e-4
    assert "mismatch" in statuses(entries()[name], backward, "models")


def test_an_empty_dropout_mask_may_be_bool_as_the_rules_say():
    def with_mask(op, args, kwargs, run):
        result = run(args, kwargs)
        return (result[0], result[1].to(dtype)) if op._opname == "native_dropout" and not args[0].numel() else result

    kernels.hooks.append(with_mask)
    dtype = torch.bool
    assert first_failure("native_dropout/float32", "shapes") is None
    dtype = torch.uint8
    assert first_failure("native_dropout/float32", "shapes").cause == "Wrong dtype"


def test_a_repeatable_bug_of_the_cpu_is_not_charged_to_a_device_that_is_right():
    def own_kernel(op, args, kwargs, run):
        return args[0] * (args[0] + 3).clamp(0, 6) / divisor if op._opname == "hardswish" else run(args, kwargs)

    kernels.hooks.append(own_kernel)
    new = Maker(torch.float32, False)
    entry, case = entries()[f"{F}hardswish"], new.case(new((5, 5)))
    with torch_private.scoped_library("aten", "IMPL") as library:
        library.impl("hardswish", lambda x: x * (x + 3).clamp(0, 6) / 5, "CPU")
        divisor = 6
        right = outcome_of(entry, case)
        divisor = 7
        assert outcome_of(entry, case).status == "mismatch"
    assert right.status is None
    assert "decomposition" in right.notes[0]


def left_out(cell, family):
    name, dtype, *backward = cell.split("/")
    seeds = tasks.seeds_for(OpCell(name, dtype, bool(backward)))
    trials = [(kind, Trial(seeds.entry, case)) for _, kind, case in cases_for(seeds, [family])]
    return {kind for kind, trial in trials if not trial.prepare() and "for want of a reference" in trial.left_out}


def test_a_cpu_that_scales_by_the_wrong_frequency_is_no_reference(monkeypatch, request):
    cell, sound = f"{F}embedding_bag/float32/backward", torch.nn.functional.embedding_bag
    assert left_out(cell, "arguments") == set()
    request.addfinalizer(cpu_bugs._scales_by_another_count.cache_clear)
    cpu_bugs._scales_by_another_count.cache_clear()
    monkeypatch.setattr(torch.nn.functional, "embedding_bag", lambda *args, **kwargs: sound(*args, **kwargs) / 2)
    assert left_out(cell, "arguments") - {"combinations"} == {"scale_grad_by_freq"}


def test_an_older_cpu_is_no_reference_for_a_polynomial_of_nan(monkeypatch):
    cell = "special.chebyshev_polynomial_u/float32"
    assert left_out(cell, "values") == set()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0"))
    assert left_out(cell, "values") == {"NaN"}
