"""Whether a model survives half precision on the device: overflow, each op, and the outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from pytest_amdgpu.checks.compiled import eagerly, is_compiled
from pytest_amdgpu.checks.generators import generator_states
from pytest_amdgpu.checks.model_copy import Leaves
from pytest_amdgpu.checks.modules import scripted_wholes
from pytest_amdgpu.checks.overflow import Extents, Overflow, first_overflow, recording_extents
from pytest_amdgpu.checks.parity import EachOp, OpFindings, add_to_outcome, race_note
from pytest_amdgpu.numerics.custom_kernels import learn_from_device
from pytest_amdgpu.numerics.distance import Comparison, compare_output
from pytest_amdgpu.numerics.limits import OUTPUT_LIMITS
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome


@dataclass(frozen=True)
class ModelRun:
    model: nn.Module
    run: Callable[[], Leaves]


@dataclass(frozen=True)
class HalfFindings:
    ops: OpFindings
    overflow: Overflow | None
    worst_output: Comparison | None
    """None if the model draws random numbers."""
    scripted: tuple[str, ...] = ()
    compiled: bool = False

    def outcome(self) -> Outcome:
        outcome, worst = Outcome(status="pass"), self.worst_output
        if worst is None:
            outcome.notes.append("The model draws random numbers, so only overflow and single ops were checked.")
        if self.compiled:
            outcome.notes.append("Not checked: the code that torch.compile makes, since it hides the modules' outputs.")
        for name in self.scripted:
            outcome.notes.append(
                f"Not checked: an overflow between the submodules of {name}, which is TorchScript, unless it reaches "
                "that module's output. To check it, give the module that it was made from."
            )
        if self.overflow:
            finite = f" The output is finite, but {worst}." if worst and 0 < worst.error < math.inf else ""
            detail = f"Overflow in half precision: {self.overflow}.{finite} Keep this module in float32."
            outcome.fail(Cause.WRONG_OP if self.ops.wrong_ops else Cause.OVERFLOW, detail)
            outcome.metrics["first_wrong_module"] = self.overflow.module
        elif worst and worst.is_wrong and self.ops.races:
            outcome.notes.append(race_note(self.ops))
        elif worst and worst.is_wrong and not self.ops.wrong_ops:
            outcome.fail(
                Cause.WRONG_OUTPUT,
                f"In half precision {worst}, though no module overflows and every op is right. "
                "Keep the model's most sensitive modules in float32.",
            )
        add_to_outcome(self.ops, outcome)
        return outcome


def check_half(half: ModelRun, in_float32: ModelRun, dtype: torch.dtype, each_op: EachOp) -> HalfFindings:
    """`half` is on the device, and `in_float32` on the CPU."""
    actual, extents = _with_extents(half)
    ops = each_op(half.model, half.run)
    learn_from_device(list(ops.unchecked), is_complete=not ops.stopped_by)
    before = generator_states()
    expected, reference_extents = _with_extents(in_float32)
    is_random = generator_states() != before
    worst = None if is_random else _worst_output(actual, expected, OUTPUT_LIMITS[dtype])
    overflow = first_overflow(reference_extents, extents)
    return HalfFindings(ops, overflow, worst, tuple(scripted_wholes(half.model)), is_compiled(half.model))


def _with_extents(subject: ModelRun) -> tuple[Leaves, Extents]:
    extents: Extents = {}
    with eagerly(), recording_extents(subject.model, extents):
        return subject.run(), extents


def _worst_output(actual: Leaves, expected: Leaves, limit: float) -> Comparison:
    names = [name for name, wanted in expected.items() if name in actual and wanted.is_floating_point()]
    comparisons = (compare_output(actual[name], expected[name], limit, name) for name in names)
    return max(comparisons, key=lambda each: each.error, default=Comparison("output", 0.0, limit))
