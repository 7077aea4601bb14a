"""Compares a model on the device with the same model on the CPU: each op, and every output."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from pytest_amdgpu.checks.batches import replayable
from pytest_amdgpu.checks.compiled import compiled_in_place
from pytest_amdgpu.checks.dry_run import rehearse
from pytest_amdgpu.checks.model_copy import CPU, GRADIENTS, HALVES, Leaves, Subject
from pytest_amdgpu.checks.model_traces import Tracer
from pytest_amdgpu.checks.parity import EachOp, OpFindings
from pytest_amdgpu.checks.sensitivity import Gap, Limits, Sensitivity, is_exact, measure_sensitivity
from pytest_amdgpu.numerics.custom_kernels import custom_ops_on, learn_from_device
from pytest_amdgpu.numerics.distance import output_error
from pytest_amdgpu.numerics.limits import OUTPUT_LIMITS


@dataclass(frozen=True)
class Misfit:
    """An output of another dtype or shape than the CPU's."""

    name: str
    found: torch.Tensor
    wanted: torch.Tensor


@dataclass(frozen=True)
class Parity:
    ops: OpFindings
    error: Exception | None = None
    """What the model raised on the device. Then only single ops were checked."""
    uncompiled: tuple[str, ...] = ()
    """The modules whose `compile()` a copy does not keep."""
    draws_random_numbers: bool = False
    outputs_compared: bool = True
    """Those of a model that draws random numbers are compared in eval mode, unless it draws them there too."""
    max_output_error: float | None = None
    one_sided: str = ""
    """An output that only one of the two has."""
    misfit: Misfit | None = None
    gap: Gap | None = None
    """The first output beyond its limit."""
    sensitivity: Sensitivity | None = None
    """Measured if there is a gap, and no wrong op to explain it."""
    sensitivity_failure: Exception | None = None


def compare_with_cpu(model: nn.Module, batch: Any, device: torch.device, backward: bool, each_op: EachOp) -> Parity:
    __tracebackhide__ = True
    batch = replayable(batch)
    with custom_ops_on(device):
        rehearse(model, batch, device)
        error = _error_of(Subject(model, batch, device), backward)
        parity = Parity(_check_ops(model, batch, device, backward, each_op), error, compiled_in_place(model))
        learn_from_device(list(parity.ops.unchecked), is_complete=not parity.ops.stopped_by)
        return parity if error else _with_outputs(parity, model, batch, device, backward)


def _with_outputs(parity: Parity, model: nn.Module, batch: Any, device: torch.device, backward: bool) -> Parity:
    __tracebackhide__ = True
    twin = Subject(model, batch, CPU)
    expected = twin.run(backward)
    if twin.drew_random_numbers:
        twin = Subject(model, batch, CPU)
        model = twin.model.eval()
        expected = twin.run(backward := False)  # in eval mode a model need not have a gradient
        parity = replace(parity, draws_random_numbers=True, outputs_compared=not twin.drew_random_numbers)
        if not parity.outputs_compared:
            return parity
    actual = Subject(model, batch, device).run(backward)
    if different := [name for name in expected | actual if name not in expected or name not in actual]:
        return replace(parity, one_sided=different[0])
    dtypes = twin.dtypes | {leaf.dtype for leaf in actual.values()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    elif retyped := next((name for name in expected if actual[name].dtype != expected[name].dtype), None):
        return replace(parity, misfit=Misfit(retyped, actual[retyped], expected[retyped]))
    limits = Limits(max(OUTPUT_LIMITS.get(dtype, 0.0) for dtype in dtypes), not dtypes.isdisjoint(HALVES))
    parity = _with_first_gap(parity, actual, expected, limits)
    if not parity.gap or parity.ops.wrong_ops or parity.ops.races:
        return parity
    try:
        return replace(parity, sensitivity=measure_sensitivity(Tracer(model, batch, device, backward), actual, limits))
    except Exception as error:
        return replace(parity, sensitivity_failure=error)


def _error_of(subject: Subject, backward: bool) -> Exception | None:
    """An exception counts only outside a dispatch mode."""
    try:
        subject.run(backward)
    except Exception as error:
        return error
    return None


def _check_ops(model: nn.Module, batch: Any, device: torch.device, backward: bool, each_op: EachOp) -> OpFindings:
    try:
        subject = Subject(model, batch, device)
    except Exception as error:  # the first run lost the device
        return OpFindings((), 0, Counter(), error)
    return each_op(subject.model, lambda: subject.run(backward))


def _with_first_gap(parity: Parity, actual: Leaves, expected: Leaves, limits: Limits) -> Parity:
    errors = {name: output_error(actual[name], wanted) for name, wanted in expected.items()}
    floats = [errors[name] for name, wanted in expected.items() if not is_exact(wanted) and name != GRADIENTS]
    parity = replace(parity, max_output_error=max(filter(math.isfinite, floats), default=None))
    for name, wanted in expected.items():
        if errors[name] > limits.of(name, wanted):
            misfit = None if actual[name].shape == wanted.shape else Misfit(name, actual[name], wanted)
            return replace(parity, gap=Gap(name, errors[name], is_exact(wanted)), misfit=misfit)
    return parity
