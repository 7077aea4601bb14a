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
from pytest_amdgpu.checks.parity import EachOp, OpFindings, race_note, with_op_findings
from pytest_amdgpu.checks.sensitivity import Gap
from pytest_amdgpu.numerics.compare import Difference, compare, in_words
from pytest_amdgpu.numerics.custom_kernels import learn_from_device
from pytest_amdgpu.numerics.policies import against_float32
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome


@dataclass(frozen=True)
class ModelRun:
    """A model, with a function that runs it on its batch."""

    model: nn.Module
    run: Callable[[], Leaves]


@dataclass(frozen=True)
class HalfFindings:
    ops: OpFindings
    overflow: Overflow | None
    worst_output: Gap | None
    """None if the model draws random numbers."""
    scripted: tuple[str, ...] = ()
    compiled: bool = False

    def outcome(self) -> Outcome:
        outcome, worst = Outcome(status="pass", notes=self._notes()), self.worst_output
        if self.overflow:
            error = worst.difference.error if worst else 0.0
            finite = (
                f" The output is finite, but {worst.name} {in_words(error)}." if worst and 0 < error < math.inf else ""
            )
            detail = f"Overflow in half precision: {self.overflow}.{finite} Keep this module in float32."
            outcome = outcome.failed(Cause.WRONG_OP if self.ops.wrong_ops else Cause.OVERFLOW, detail)
            outcome = outcome.with_metrics({"first_wrong_module": self.overflow.module})
        elif worst and worst.difference.is_wrong and not self.ops.races and not self.ops.wrong_ops:
            outcome = outcome.failed(
                Cause.WRONG_OUTPUT,
                f"In half precision {worst}, though no module overflows and every op is right. "
                "Keep the model's most sensitive modules in float32.",
            )
        return with_op_findings(outcome, self.ops)

    def _notes(self) -> list[str]:
        notes = []
        if self.worst_output is None:
            notes.append("The model draws random numbers, so only overflow and single ops were checked.")
        elif self.worst_output.difference.is_wrong and self.ops.races and not self.overflow:
            notes.append(race_note(self.ops))
        if self.compiled:
            notes.append("Not checked: the code that torch.compile makes, since it hides the modules' outputs.")
        for name in self.scripted:
            notes.append(
                f"Not checked: an overflow between the submodules of {name}, which is TorchScript, unless it reaches "
                "that module's output. To check it, give the module that it was made from."
            )
        return notes


def check_half(half: ModelRun, in_float32: ModelRun, dtype: torch.dtype, each_op: EachOp) -> HalfFindings:
    """Compares a model in half precision with its float32 twin.

    `half` is on the device, and `in_float32` on the CPU.
    """
    actual, extents = _with_extents(half)
    ops = each_op(half.model, half.run)
    learn_from_device(list(ops.unchecked), is_complete=not ops.stopped_by)
    before = generator_states()
    expected, reference_extents = _with_extents(in_float32)
    is_random = generator_states() != before
    worst = None if is_random else _worst_output(actual, expected, dtype)
    overflow = first_overflow(reference_extents, extents)
    return HalfFindings(ops, overflow, worst, tuple(scripted_wholes(half.model)), is_compiled(half.model))


def _with_extents(subject: ModelRun) -> tuple[Leaves, Extents]:
    extents: Extents = {}
    with eagerly(), recording_extents(subject.model, extents):
        return subject.run(), extents


def _worst_output(actual: Leaves, expected: Leaves, half: torch.dtype) -> Gap:
    """A model may return any of its dtypes, so those are left to the check of each op."""
    gaps = [
        Gap(name, compare(actual[name], wanted, against_float32(half, actual[name].dtype)))
        for name, wanted in expected.items()
        if name in actual and wanted.is_floating_point()
    ]
    return max(
        gaps, key=lambda gap: (gap.difference.is_wrong, gap.difference.error), default=Gap("output", Difference())
    )
