"""Judges two runs of a layer, made on memory that was dirtied in different ways."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pytest_amdgpu.numerics.limits import ATTENTION_SLACK, BACKWARD_SLACK, ELEMENT_MARGIN, OP_LIMITS
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.suites.kernels.references import Reference, rms
from pytest_amdgpu.suites.kernels.shapes import Attention, Sizes
from pytest_amdgpu.suites.kernels.sizing import Work

DIRT = (math.nan, 12288.0)
"""What the free memory holds before each run. The second is exact in every dtype, and far from any result."""


@dataclass(frozen=True)
class Flaw:
    cause: Cause
    result: int
    words: str
    """They follow the result's name."""
    element: Sizes = ()
    allowed: float = 0.0
    """How far that element may be off."""


def limit_of(work: Work) -> float:
    slack = (BACKWARD_SLACK if work.backward else 1) * (ATTENTION_SLACK if isinstance(work.shape, Attention) else 1)
    return OP_LIMITS[getattr(torch, work.dtype)] * slack


def result_forms(work: Work) -> dict[str, Sizes]:
    """Each result's name and shape."""
    if not work.backward:
        return {"output": work.shape.output()}
    return {f"gradient of {operand.name}": operand.shape for operand in work.shape.operands() if not operand.below}


def flaws_of(work: Work, runs: Sequence[Sequence[Tensor]], references: Sequence[Reference]) -> list[Flaw]:
    """At most one for each result. Runs that differ but are both right, as with atomic sums, have none."""
    flaws = []
    for n, form in enumerate(result_forms(work).values()):
        first, second = runs[0][n], runs[-1][n]
        own = [reference for reference in references if reference.result == n]
        early = _flaw(work, n, form, first, own)
        if early and early.cause in (Cause.WRONG_SHAPE, Cause.WRONG_DTYPE):
            flaws.append(early)
        elif torch.equal(first, second):
            flaws += [early] if early else []
        elif flaw := _of_both(work, first, second, early, _flaw(work, n, form, second, own)):
            flaws.append(flaw)
    return flaws


def _of_both(work: Work, first: Tensor, second: Tensor, early: Flaw | None, late: Flaw | None) -> Flaw | None:
    flaw = early or late
    if flaw is None or first.shape != second.shape:
        return flaw
    if (stale := first.isnan() & ~second.isnan()).any():
        words = f"depends on what its memory held before: {_census(stale)} NaN only when that was NaN"
        return Flaw(Cause.UNWRITTEN_OUTPUT, flaw.result, words)
    one, other = first.float().nan_to_num(0, 0, 0), second.float().nan_to_num(0, 0, 0)
    apart = (one - other).abs() > 2 * ELEMENT_MARGIN * limit_of(work) * one.abs().clamp_min(rms(one))
    if apart.any():
        words = f"changes between two calls on the same input: {_census(apart)} different. In one call it {flaw.words}"
        return replace(flaw, cause=Cause.NOT_REPEATABLE, words=words)
    return flaw


def _census(marked: Tensor) -> str:
    count, first = int(marked.sum()), list(_position(marked.byte()))
    return f"{count:,} of {marked.numel():,} elements, from {first}, {'is' if count == 1 else 'are'}"


def _position(tensor: Tensor) -> Sizes:
    return tuple(int(index) for index in torch.unravel_index(tensor.argmax(), tensor.shape))


def _flaw(work: Work, n: int, form: Sizes, found: Tensor, references: Sequence[Reference]) -> Flaw | None:
    if found.shape != form:
        return Flaw(Cause.WRONG_SHAPE, n, f"has the shape {list(found.shape)}, not {list(form)}")
    if found.dtype != getattr(torch, work.dtype):
        return Flaw(Cause.WRONG_DTYPE, n, f"is {found.dtype}, not {work.dtype}")
    if not all(map(math.isfinite, torch.aminmax(found))):
        return Flaw(Cause.WRONG_NON_FINITE, n, f"should be finite, but {_census(~found.isfinite())} not")
    return next(filter(None, (_against(reference, found, limit_of(work)) for reference in references)), None)


def _against(reference: Reference, whole: Tensor, limit: float) -> Flaw | None:
    found, expected = reference.take(whole), reference.expected
    errors, sizes = (found - expected).abs_(), expected.abs().clamp_min_(reference.scale)
    where = f" in {reference.where}" if reference.where else ""
    scale = reference.scale
    size = max(rms(expected), scale) if isinstance(scale, float) else rms(expected if not where else sizes)
    if (error := rms(errors)) > limit * size:
        words = f"is {100 * error / size:.3g}% off{where}, where {100 * limit:.3g}% is allowed"
        return Flaw(Cause.WRONG_VALUES, reference.result, words)
    if float(errors.div_(sizes).max()) <= ELEMENT_MARGIN * limit:
        return None
    at = _position(errors)
    words = f"has {float(found[at]):.5g} for {float(expected[at]):.5g} at {list(at)}{where}"
    allowed = ELEMENT_MARGIN * limit * float(sizes[at])
    return Flaw(Cause.WRONG_VALUES, reference.result, words, () if where else at, allowed)
