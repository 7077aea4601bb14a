"""Compares a model on the device with the same model on the CPU, and tells a sensitive model from a wrong device."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pytest_amdgpu.api.each_op import check_each_op
from pytest_amdgpu.api.subject import CPU, GRADIENTS, HALVES, Leaves, Subject
from pytest_amdgpu.api.traces import CpuTrace, DeviceTrace, Tracer
from pytest_amdgpu.checks.decisions import count_flips
from pytest_amdgpu.checks.distance import OP_LIMITS, OUTPUT_LIMITS, in_words, relative_error
from pytest_amdgpu.matrix.outcomes import Outcome

# One ReLU that changes sign moves a healthy float32 model's gradients by 1%, so the check of each op is the fine one.
_GRADIENT_LIMIT = 0.05
# Times what rounding does on the CPU. Among hundreds of inner values, one will stray further.
_MARGIN, _INNER_MARGIN = 3.0, 6.0
# In half precision a near tie may fall either way.
_FLIPS_IN_HALF = 0.1
# A single number, such as a loss, needs many draws to show how far it can move. Most models are settled by the first.
_MOST_DRAWS = 8


@dataclass(frozen=True)
class _Limits:
    output: float
    in_half: bool

    def of(self, name: str, leaf: torch.Tensor) -> float:
        if _is_exact(leaf):
            return _FLIPS_IN_HALF if self.in_half else 0.0
        return self.output + _GRADIENT_LIMIT if name == GRADIENTS else self.output


@dataclass(frozen=True)
class _Gap:
    """A value of the device's that is beyond its limit."""

    name: str
    error: float
    exact: bool

    def __str__(self) -> str:
        counted = self.exact and math.isfinite(self.error)
        how = f"differs in {self.error:.1%} of its elements" if counted else in_words(self.error)
        return f"{'the vector of all gradients' if self.name == GRADIENTS else self.name} {how}"


@dataclass(frozen=True)
class _Sensitivity:
    reference: CpuTrace
    errors: dict[str, float]
    """Against the CPU when it makes the device's choices."""
    movements: dict[str, float]
    """How far rounding moves those values that are still beyond their limits."""
    unexplained: _Gap | None


def compare_with_cpu(model: nn.Module, batch: Any, device: torch.device, backward: bool) -> Outcome:
    outcome = Outcome(status="pass")
    Subject(model, batch, device).run(backward)  # an exception counts only outside a dispatch mode
    check_each_op(Subject(model, batch, device), backward, outcome)
    wrong_output = _compare_outputs(model, batch, device, backward, outcome)
    if wrong_output:
        outcome.status, outcome.cause = "mismatch", outcome.cause or "Wrong output"
        outcome.detail = f"{outcome.detail}\n{wrong_output}".strip()
    return outcome


def _compare_outputs(model: nn.Module, batch: Any, device: torch.device, backward: bool, outcome: Outcome) -> str:
    twin = Subject(model, batch, CPU)
    expected = twin.run(backward)
    if twin.drew_random_numbers:
        twin = Subject(model, batch, CPU)
        model = twin.model.eval()
        expected = twin.run(backward := False)  # in eval mode a model need not have a gradient
        how = "were not compared" if twin.drew_random_numbers else "were compared in eval mode"
        outcome.notes.append(f"The model draws random numbers, so its outputs {how}.")
        if twin.drew_random_numbers:
            return ""
    actual = Subject(model, batch, device).run(backward)
    if different := [name for name in expected | actual if name not in expected or name not in actual]:
        return f"{different[0]} exists on only one of the CPU and the device."
    dtypes = twin.dtypes | {leaf.dtype for leaf in actual.values()}
    under_autocast = torch.is_autocast_enabled(device.type)
    if under_autocast:
        dtypes.add(torch.get_autocast_dtype(device.type))
    limits = _Limits(max(OUTPUT_LIMITS.get(dtype, 0.0) for dtype in dtypes), not dtypes.isdisjoint(HALVES))
    gaps, complaint = [], ""
    for name, wanted in expected.items():
        found = actual[name]
        forms = f"{name} is {found.dtype}{list(found.shape)}, and on the CPU {wanted.dtype}{list(wanted.shape)}."
        if found.dtype != wanted.dtype and not under_autocast:
            return forms
        error = output_error(found, wanted)
        if not _is_exact(wanted) and name != GRADIENTS and math.isfinite(error):
            outcome.metrics["max_output_error"] = max(error, outcome.metrics.get("max_output_error", 0.0))
        if error > limits.of(name, wanted):
            gaps.append(_Gap(name, error, _is_exact(wanted)))
            complaint = complaint or (f"Against the CPU, {gaps[0]}." if found.shape == wanted.shape else forms)
    if not gaps or outcome.status != "pass":
        return complaint
    try:
        sensitivity = _measure_sensitivity(Tracer(model, batch, device, backward), actual, limits)
    except Exception as error:
        return f"{complaint} Whether the model is that sensitive to rounding could not be measured: {error!r:.200}"
    if gap := sensitivity.unexplained:
        movement = _percent(sensitivity.movements[gap.name])
        return f"{complaint} Rounding does not explain that: {gap}, and rounding moves it by {movement}."
    outcome.notes.append(_describe(gaps[0], sensitivity))
    return ""


def _measure_sensitivity(tracer: Tracer, actual: Leaves, limits: _Limits) -> _Sensitivity:
    """Judges the outputs of the plain run, so that a fault that hides from being watched still counts."""
    trace = tracer.on_device()
    sensitivity = _explain(tracer, trace, actual, limits)
    if sensitivity.unexplained and trace.decisions:
        # Atomic sums make a device's choices vary from run to run. Those of the plain run are then unknown.
        second = tracer.on_device()
        if _choose_differently(trace, second) and not _explain(tracer, trace, trace.outputs, limits).unexplained:
            return _explain(tracer, second, second.outputs, limits)
    return sensitivity


def _choose_differently(first: DeviceTrace, second: DeviceTrace) -> bool:
    calls = first.decisions.keys() & second.decisions.keys()
    return any(count_flips(first.decisions[call].choices, second.decisions[call].choices) for call in calls)


def _explain(tracer: Tracer, trace: DeviceTrace, outputs: Leaves, limits: _Limits) -> _Sensitivity:
    """Modules count too: a fault stands out where it enters, before the model has amplified rounding to its size."""
    reference = tracer.on_cpu(trace)
    found, wanted = trace.modules | trace.grounds | outputs, reference.values
    allowed = {
        name: limits.output
        for name, x in reference.modules.items()
        if name in found and found[name].shape == x.shape and x.any()
    }
    # What tips a choice has to be rounding, and no larger error that an output would be allowed.
    allowed |= {name: OP_LIMITS.get(found[name].dtype, 0.0) for name in reference.grounds}
    allowed |= {name: limits.of(name, x) for name, x in reference.outputs.items()}
    errors = {name: output_error(found[name], wanted[name]) if name in found else math.inf for name in allowed}
    movements = {name: 0.0 for name in allowed if errors[name] > allowed[name]}
    margins = {name: _MARGIN if name in reference.outputs else _INNER_MARGIN for name in movements}
    beyond = list(movements)

    def widen_by(draw: Leaves) -> list[str]:
        for name in movements.keys() & draw.keys():
            if math.isfinite(movement := output_error(draw[name], wanted[name])):
                movements[name] = max(movements[name], movement)
        if movements.get(GRADIENTS, 0.0) >= 1 and math.isfinite(errors[GRADIENTS]):
            margins[GRADIENTS] = math.inf  # once they are all noise, even their size varies by orders of magnitude
        return [name for name in beyond if errors[name] > margins[name] * movements[name]]

    for seed in range(_MOST_DRAWS):
        if beyond:
            with contextlib.suppress(RuntimeError):  # the CPU lacks some kernels in half precision
                beyond = widen_by(tracer.with_other_rounding(trace, reference.flips, seed).values)
    if beyond:  # the CPU's own result may be the poor one
        with contextlib.suppress(RuntimeError, TypeError):  # some models have a dtype written into them
            wide = tracer.on_cpu(trace, reference.flips, torch.float32 if limits.in_half else torch.float64).values
            both = found.keys() & wide.keys() & movements.keys()
            accurate = {name for name in both if output_error(found[name], wide[name]) <= allowed[name]}
            beyond = [name for name in widen_by(wide) if name not in accurate]
    gaps = (_Gap(name, errors[name], _is_exact(wanted[name])) for name in beyond)
    return _Sensitivity(reference, errors, movements, next(gaps, None))


def _describe(gap: _Gap, sensitivity: _Sensitivity) -> str:
    difference = gap if math.isfinite(gap.error) else f"{gap.name} has another shape, or other non-finite values"
    sentences = [f"The model is sensitive to rounding: against the CPU, {difference}, though no op is wrong."]
    if flips := sensitivity.reference.flips:
        function, number = next(iter(flips))
        sentences.append(
            f"Rounding tips {flips.total():,} of its choices, first in call {number} to `{function}`. "
            f"With the device's choices the CPU is within {_percent(sensitivity.errors[gap.name])}."
        )
    if movement := sensitivity.movements.get(gap.name):
        sentences.append(f"On the CPU, rounding alone moves it by {_percent(movement)}.")
    movements = sensitivity.movements
    if blurred := [name for name in sensitivity.reference.outputs if _MARGIN * movements.get(name, 0.0) >= 1]:
        sentences.append(f"Rounding moves {blurred[0]} so far that comparing says little; each op's check stands.")
    return " ".join(sentences)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _is_exact(leaf: torch.Tensor) -> bool:
    return not (leaf.is_floating_point() or leaf.is_complex())


def output_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    if found.shape != wanted.shape:
        return math.inf
    found, wanted = found.to_dense(), wanted.to_dense()
    if wanted.is_complex():
        found, wanted = torch.view_as_real(found.resolve_conj()), torch.view_as_real(wanted.resolve_conj())
    if not wanted.is_floating_point():
        return float((found != wanted).sum()) / max(wanted.numel(), 1)
    # Masked logits, at the dtype's minimum, would drown every other value.
    masked = (found == torch.finfo(found.dtype).min) & (wanted == torch.finfo(wanted.dtype).min)
    return relative_error(found.masked_fill(masked, 0), wanted.masked_fill(masked, 0))
