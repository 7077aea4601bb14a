"""Judges two runs of a layer, made on memory that was dirtied in different ways."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pytest_amdgpu.numerics.compare import compare, compare_form, compare_input, norm
from pytest_amdgpu.numerics.policies import (
    ATTENTION_SLACK,
    BACKWARD_SLACK,
    LAYER_ELEMENT_MARGIN,
    OP_TOLERANCES,
    for_layer,
)
from pytest_amdgpu.results.causes import BY_CODE, Cause
from pytest_amdgpu.suites.kernels.references import Reference, rms
from pytest_amdgpu.suites.kernels.shapes import Attention, Sizes
from pytest_amdgpu.suites.kernels.sizing import Work

DIRT = (math.nan, 12288.0)
"""What the free memory holds before each run. The second is exact in every dtype, and far from any result."""


@dataclass(frozen=True)
class Flaw:
    """What is wrong with one result of a layer, and at which element."""

    cause: Cause
    result: int
    words: str
    """They follow the result's name."""
    element: Sizes = ()
    allowed: float = 0.0
    """How far that element may be off."""


def tolerance_of(work: Work) -> float:
    """Returns the relative error that a layer may have, which is larger for backward and for attention."""
    slack = (BACKWARD_SLACK if work.backward else 1) * (ATTENTION_SLACK if isinstance(work.shape, Attention) else 1)
    return OP_TOLERANCES[getattr(torch, work.dtype)] * slack


def result_forms(work: Work) -> dict[str, Sizes]:
    """Each result's name and shape."""
    if not work.backward:
        return {"output": work.shape.output()}
    return {f"gradient of {operand.name}": operand.shape for operand in work.shape.operands() if not operand.below}


def flaws_of(work: Work, runs: Sequence[Sequence[Tensor]], references: Sequence[Reference]) -> list[Flaw]:
    """Lists what is wrong with a layer's results, at most one flaw for each.

    Runs that differ but are both right, as with atomic sums, have none.
    """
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


def changed_inputs(work: Work, afterwards: Sequence[Tensor], before: Sequence[Tensor]) -> list[Flaw]:
    """Lists a flaw for each input that the layer has written to."""
    differences = zip(work.shape.operands(), map(compare_input, afterwards, before), strict=True)
    return [
        Flaw(Cause.CHANGES_INPUT, 0, f"comes with a change to the input {operand.name}, which {difference.words}")
        for operand, difference in differences
        if difference.is_wrong
    ]


def _of_both(work: Work, first: Tensor, second: Tensor, early: Flaw | None, late: Flaw | None) -> Flaw | None:
    flaw = early or late
    if flaw is None or first.shape != second.shape:
        return flaw
    if (stale := first.isnan() & ~second.isnan()).any():
        words = f"depends on what its memory held before: {_census(stale)} NaN only when that was NaN"
        return Flaw(Cause.UNWRITTEN_OUTPUT, flaw.result, words)
    one, other = first.float().nan_to_num(0, 0, 0), second.float().nan_to_num(0, 0, 0)
    apart = (one - other).abs() > 2 * LAYER_ELEMENT_MARGIN * tolerance_of(work) * one.abs().clamp_min(rms(one))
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
    if (difference := compare_form(found, getattr(torch, work.dtype), form)).kind:
        return Flaw(BY_CODE[difference.kind], n, difference.words)
    if not all(map(math.isfinite, torch.aminmax(found))):
        return Flaw(Cause.WRONG_NON_FINITE, n, f"should be finite, but {_census(~found.isfinite())} not")
    return next(filter(None, (_against(reference, found, tolerance_of(work)) for reference in references)), None)


def _against(reference: Reference, whole: Tensor, tolerance: float) -> Flaw | None:
    found, expected, scale = reference.take(whole), reference.expected, reference.scale
    if isinstance(scale, float):
        size = max(norm(expected), scale * math.sqrt(expected.numel()))
    else:
        size = norm(expected.abs().clamp_min_(scale) if reference.where else expected)
    difference = compare(found, expected, replace(for_layer(tolerance, scale, size), dtype=found.dtype))
    if difference.kind is None:
        return None
    words = f"{difference.words}, in {reference.where}" if reference.where else difference.words
    element = () if reference.where else difference.index
    return Flaw(BY_CODE[difference.kind], reference.result, words, element, difference.allowed)
