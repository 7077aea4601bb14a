"""Compares a model on the device with the same model on the CPU: each op, and every output."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from pytest_amdgpu.checks.batches import replayable
from pytest_amdgpu.checks.compiled import compiled_in_place
from pytest_amdgpu.checks.dry_run import dry_run
from pytest_amdgpu.checks.gradients import GradientGap, dropping_gradients, joined
from pytest_amdgpu.checks.model_copy import CPU, GRADIENTS, HALVES, Leaves, Subject
from pytest_amdgpu.checks.model_traces import Tracer
from pytest_amdgpu.checks.parity import EachOp, OpFindings
from pytest_amdgpu.checks.sensitivity import Gap, Sensitivity, Tolerances, is_exact, measure_sensitivity
from pytest_amdgpu.numerics.compare import compare
from pytest_amdgpu.numerics.custom_kernels import custom_ops_on, learn_from_device
from pytest_amdgpu.numerics.policies import OUTPUT_TOLERANCES


@dataclass(frozen=True)
class Parity:
    """What the comparison of a model with the CPU has found, before it is worded."""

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
    gap: Gap | None = None
    """The first output beyond its tolerance."""
    sensitivity: Sensitivity | None = None
    """Measured if there is a gap, and no wrong op to explain it."""
    sensitivity_failure: Exception | None = None

    @property
    def has_wrong_form(self) -> bool:
        return self.gap is not None and self.gap.difference.kind in ("wrong_dtype", "wrong_shape")


def compare_with_cpu(model: nn.Module, batch: Any, device: torch.device, backward: bool, each_op: EachOp) -> Parity:
    """Checks each of a model's ops on the device, and then its outputs, against the CPU."""
    __tracebackhide__ = True
    batch = replayable(batch)
    with custom_ops_on(device):
        draws_random_numbers = dry_run(model, batch, device)
        actual, gradients, error = _attempt(Subject(model, batch, device), backward)
        parity = Parity(_check_ops(model, batch, device, backward, each_op), error, compiled_in_place(model))
        learn_from_device(list(parity.ops.unchecked), is_complete=not parity.ops.stopped_by)
        if error:
            return parity
        parity = replace(parity, draws_random_numbers=draws_random_numbers)
        return _with_outputs(parity, actual, gradients, Tracer(model, batch, device, backward))


def _with_outputs(parity: Parity, actual: Leaves, gradients: list[torch.Tensor], runs: Tracer) -> Parity:
    __tracebackhide__ = True
    gradient_gap = GradientGap(gradients)
    if not parity.draws_random_numbers:
        twin = Subject(runs.model, runs.batch, CPU)
        expected = twin.outputs(runs.backward, gradient_gap.measuring)
    if parity.draws_random_numbers or twin.drew_random_numbers:
        gradients.clear()
        twin = Subject(runs.model, runs.batch, CPU)
        runs = replace(runs, model=twin.model.eval(), backward=False)  # in eval mode a model need not have a gradient
        expected = twin.run()
        parity = replace(parity, draws_random_numbers=True, outputs_compared=not twin.drew_random_numbers)
        if not parity.outputs_compared:
            return parity
        actual = Subject(runs.model, runs.batch, runs.device).run()
    if different := [name for name in expected | actual if name not in expected or name not in actual]:
        return replace(parity, one_sided=different[0])
    dtypes = twin.dtypes | {leaf.dtype for leaf in actual.values()} | ({torch.float32} if runs.backward else set())
    del twin  # a second one would need as much memory again
    if autocasts := torch.is_autocast_enabled(runs.device.type):
        dtypes.add(torch.get_autocast_dtype(runs.device.type))
    tolerances = Tolerances(max(OUTPUT_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), not dtypes.isdisjoint(HALVES))
    parity = _with_first_gap(parity, actual, expected, tolerances, autocasts)
    if runs.backward and (parity.gap or not gradient_gap.is_within(tolerances.for_gradients)):
        actual = actual | {GRADIENTS: joined(gradients)}
        if not parity.gap:  # to say where they differ takes the whole vectors
            expected = Subject(runs.model, runs.batch, CPU).run(backward=True)
            parity = _with_first_gap(parity, actual, expected, tolerances, autocasts)
    if not parity.gap or parity.gap.difference.kind == "wrong_dtype" or parity.ops.wrong_ops or parity.ops.races:
        return parity
    try:
        return replace(parity, sensitivity=measure_sensitivity(runs, actual, tolerances))
    except Exception as error:
        return replace(parity, sensitivity_failure=error)


def _attempt(subject: Subject, backward: bool) -> tuple[Leaves, list[torch.Tensor], Exception | None]:
    """The outputs and the gradients, or an exception, which counts only outside a dispatch mode."""
    try:
        return subject.outputs(backward), subject.take_gradients(), None
    except Exception as error:
        return {}, [], error


def _check_ops(model: nn.Module, batch: Any, device: torch.device, backward: bool, each_op: EachOp) -> OpFindings:
    try:
        subject = Subject(model, batch, device)
    except Exception as error:  # the first run lost the device
        return OpFindings((), 0, Counter(), error)
    return each_op(subject.model, lambda: subject.outputs(backward, dropping_gradients))


def _with_first_gap(
    parity: Parity, actual: Leaves, expected: Leaves, tolerances: Tolerances, autocasts: bool
) -> Parity:
    """Under autocast the CPU's dtypes are not the device's. A wrong dtype comes first: rounding never explains it."""
    gaps, errors = [], []
    for name, wanted in expected.items():
        policy = tolerances.policy(name, wanted, (actual if autocasts else expected)[name].dtype)
        if (difference := compare(actual[name], wanted, policy)).is_wrong:
            gaps.append(Gap(name, difference))
        if not is_exact(wanted) and name != GRADIENTS and math.isfinite(difference.error):
            errors.append(difference.error)
    first = min(gaps, key=lambda gap: gap.difference.kind != "wrong_dtype", default=None)
    return replace(parity, max_output_error=max(errors, default=None), gap=first)
