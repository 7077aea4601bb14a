"""Tells a model that is sensitive to rounding from a device that is wrong."""

import contextlib
import math
from dataclasses import dataclass

import torch

from pytest_amdgpu.checks.decisions import count_flips
from pytest_amdgpu.checks.model_copy import GRADIENTS, Leaves
from pytest_amdgpu.checks.model_traces import CpuTrace, DeviceTrace, Tracer
from pytest_amdgpu.numerics.distance import in_words, output_error
from pytest_amdgpu.numerics.limits import ALL_GRADIENTS_LIMIT, FLIPS_IN_HALF, INNER_MARGIN, OP_LIMITS, OUTPUT_MARGIN

# A single number, such as a loss, needs many draws to show how far it can move. Most models are settled by the first.
_MOST_DRAWS = 8


@dataclass(frozen=True)
class Limits:
    output: float
    in_half: bool

    def of(self, name: str, leaf: torch.Tensor) -> float:
        if is_exact(leaf):
            return FLIPS_IN_HALF if self.in_half else 0.0
        return self.output + ALL_GRADIENTS_LIMIT if name == GRADIENTS else self.output


@dataclass(frozen=True)
class Gap:
    """A value of the device's that is beyond its limit."""

    name: str
    error: float
    exact: bool

    def __str__(self) -> str:
        counted = self.exact and math.isfinite(self.error)
        how = f"differs in {self.error:.1%} of its elements" if counted else in_words(self.error)
        return f"{'the vector of all gradients' if self.name == GRADIENTS else self.name} {how}"


@dataclass(frozen=True)
class Sensitivity:
    reference: CpuTrace
    errors: dict[str, float]
    """Against the CPU when it makes the device's choices."""
    movements: dict[str, float]
    """How far rounding moves those values that are still beyond their limits."""
    unexplained: Gap | None

    @property
    def blurred(self) -> list[str]:
        """The outputs that rounding moves so far that any value would pass."""
        return [name for name in self.reference.outputs if OUTPUT_MARGIN * self.movements.get(name, 0.0) >= 1]


def measure_sensitivity(tracer: Tracer, actual: Leaves, limits: Limits) -> Sensitivity:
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


def _explain(tracer: Tracer, trace: DeviceTrace, outputs: Leaves, limits: Limits) -> Sensitivity:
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
    margins = {name: OUTPUT_MARGIN if name in reference.outputs else INNER_MARGIN for name in movements}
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
    gaps = (Gap(name, errors[name], is_exact(wanted[name])) for name in beyond)
    return Sensitivity(reference, errors, movements, next(gaps, None))


def is_exact(leaf: torch.Tensor) -> bool:
    return not (leaf.is_floating_point() or leaf.is_complex())
