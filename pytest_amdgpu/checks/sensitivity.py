"""Tells a model that is sensitive to rounding from a device that is wrong."""

import contextlib
import math
from dataclasses import dataclass

import torch

from pytest_amdgpu.checks.decisions import count_flips
from pytest_amdgpu.checks.model_copy import GRADIENTS, Leaves
from pytest_amdgpu.checks.model_traces import CpuTrace, DeviceTrace, Tracer
from pytest_amdgpu.numerics import policies
from pytest_amdgpu.numerics.compare import Difference, Policy, compare

# A single number, such as a loss, needs many draws to show how far it can move. Most models are settled by the first.
_MOST_DRAWS = 8
_OUTPUT_MARGIN, _INNER_MARGIN = 3.0, 6.0
"""Times what rounding does on the CPU. Among hundreds of inner values, one strays further."""


@dataclass(frozen=True)
class Tolerances:
    """How far each of a model's outputs and gradients may be from the CPU's."""

    output: float
    in_half: bool

    def of(self, name: str, leaf: torch.Tensor) -> float:
        if is_exact(leaf):
            return policies.FLIPS_IN_HALF if self.in_half else 0.0
        return self._of_gradients if name == GRADIENTS else self.output

    @property
    def _of_gradients(self) -> float:
        return self.output + policies.GRADIENT_TOLERANCES[torch.float32]

    @property
    def for_gradients(self) -> Policy:
        return policies.whole_model(self._of_gradients)

    def policy(self, name: str, leaf: torch.Tensor, dtype: torch.dtype) -> Policy:
        tolerance = self.of(name, leaf)
        return Policy(dtype, flips=tolerance) if is_exact(leaf) else policies.whole_model(tolerance, dtype)


@dataclass(frozen=True)
class Gap:
    """How one of a model's values on the device differs from the CPU's."""

    name: str
    difference: Difference

    def __str__(self) -> str:
        return f"{'the vector of all gradients' if self.name == GRADIENTS else self.name} {self.difference.words}"


@dataclass(frozen=True)
class Sensitivity:
    """How much of a model's difference from the CPU is explained by rounding, and what is left."""

    reference: CpuTrace
    errors: dict[str, float]
    """Against the CPU when it makes the device's choices."""
    movements: dict[str, float]
    """How far rounding moves those values that are still beyond their tolerances."""
    unexplained: Gap | None

    @property
    def blurred(self) -> list[str]:
        """The outputs that rounding moves so far that any value would pass."""
        return [name for name in self.reference.outputs if _OUTPUT_MARGIN * self.movements.get(name, 0.0) >= 1]


def measure_sensitivity(tracer: Tracer, actual: Leaves, tolerances: Tolerances) -> Sensitivity:
    """Judges the outputs of the plain run, so that a fault that hides from being watched still counts."""
    trace = tracer.on_device()
    sensitivity = _explain(tracer, trace, actual, tolerances)
    if sensitivity.unexplained and trace.decisions:
        # Atomic sums make a device's choices vary from run to run. Those of the plain run are then unknown.
        second = tracer.on_device()
        if _choose_differently(trace, second) and not _explain(tracer, trace, trace.outputs, tolerances).unexplained:
            return _explain(tracer, second, second.outputs, tolerances)
    return sensitivity


def _choose_differently(first: DeviceTrace, second: DeviceTrace) -> bool:
    calls = first.decisions.keys() & second.decisions.keys()
    return any(count_flips(first.decisions[call].choices, second.decisions[call].choices) for call in calls)


def _explain(tracer: Tracer, trace: DeviceTrace, outputs: Leaves, tolerances: Tolerances) -> Sensitivity:
    """Modules count too: a fault stands out where it enters, before the model has amplified rounding to its size."""
    reference = tracer.on_cpu(trace)
    found, wanted = trace.modules | trace.grounds | outputs, reference.values
    allowed = {
        name: tolerances.output
        for name, x in reference.modules.items()
        if name in found and found[name].shape == x.shape and x.any()
    }
    # What tips a choice has to be rounding, and no larger error that an output would be allowed.
    allowed |= {name: policies.OP_TOLERANCES.get(found[name].dtype, 0.0) for name in reference.grounds}
    allowed |= {name: tolerances.of(name, x) for name, x in reference.outputs.items()}
    errors = {name: _error(found.get(name), wanted[name]) for name in allowed}
    movements = {name: 0.0 for name in allowed if errors[name] > allowed[name]}
    margins = {name: _OUTPUT_MARGIN if name in reference.outputs else _INNER_MARGIN for name in movements}
    beyond = list(movements)

    def widen_by(draw: Leaves) -> list[str]:
        for name in movements.keys() & draw.keys():
            if math.isfinite(movement := _error(draw[name], wanted[name])):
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
            wide = tracer.on_cpu(trace, reference.flips, torch.float32 if tolerances.in_half else torch.float64).values
            both = found.keys() & wide.keys() & movements.keys()
            accurate = {name for name in both if _error(found[name], wide[name]) <= allowed[name]}
            beyond = [name for name in widen_by(wide) if name not in accurate]
    gaps = (Gap(name, _difference(found.get(name), wanted[name], allowed[name])) for name in beyond)
    return Sensitivity(reference, errors, movements, next(gaps, None))


def _difference(found: torch.Tensor | None, wanted: torch.Tensor, tolerance: float) -> Difference:
    if found is None:
        return Difference("wrong_shape", math.inf, words="is missing")
    return compare(found, wanted, policies.whole_model(tolerance, found.dtype))


def _error(found: torch.Tensor | None, wanted: torch.Tensor) -> float:
    """The least tolerance that it would pass, as a whole and in each element."""
    difference = _difference(found, wanted, math.inf)
    if is_exact(wanted) or not difference.largest:
        return difference.error
    return max(difference.error, difference.largest_error / difference.largest / policies.ELEMENT_MARGIN)


def is_exact(leaf: torch.Tensor) -> bool:
    """Whether a tensor holds integers or booleans, which don't round."""
    return not (leaf.is_floating_point() or leaf.is_complex())
