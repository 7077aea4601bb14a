"""Layouts, one operand at a time. The views are taken on the device."""

from collections.abc import Callable
from dataclasses import replace

import torch

from pytest_amdgpu.base.sample_data import uniform
from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand, View
from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds

_MOST_OPERANDS = 5


def _inside(operand: Operand, shape: list[int], view: View) -> Operand:
    """The operand as a view of a larger base. The rest holds other values, which are still valid as indices."""
    value = operand.value
    if value.is_floating_point() or value.is_complex():
        base = (torch.arange(torch.Size(shape).numel()) % 7 % 3 * 2.5).to(value.dtype).reshape(shape)
    else:
        flat = value.reshape(-1).flip(0)
        base = flat[torch.arange(torch.Size(shape).numel()) % len(flat)].reshape(shape)
    padded = replace(operand, base=base, views=(view,), recipe="")
    padded.view_of(base).copy_(value)
    return padded


def _permuted(operand: Operand, order: list[int]) -> Operand | None:
    base = operand.value.permute(order).contiguous()
    back = tuple(order.index(axis) for axis in range(len(order)))
    permuted = replace(operand, base=base, views=(("permute", back),), recipe="")
    return None if permuted.value.is_contiguous() else permuted


def transposed(operand: Operand) -> Operand | None:
    """Lays an operand out with its last two axes swapped in memory, if it has two."""
    rank = operand.value.dim()
    return _permuted(operand, [*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else None


def reversed_axes(operand: Operand) -> Operand | None:
    return _permuted(operand, list(range(operand.value.dim()))[::-1]) if operand.value.dim() > 2 else None


def channels_last(operand: Operand) -> Operand | None:
    """Lays a 4-d or 5-d operand out with its channels innermost."""
    rank = operand.value.dim()
    return _permuted(operand, [0, *range(2, rank), 1]) if rank in (4, 5) else None


def heads_swapped(operand: Operand) -> Operand | None:
    """How models hand queries, keys and values to attention."""
    return _permuted(operand, [0, 2, 1, 3]) if operand.value.dim() == 4 else None


def stepped(operand: Operand) -> Operand | None:
    """Makes an operand a view of every second element of a larger tensor, if it has several."""
    if operand.value.dim() == 0 or operand.value.numel() < 2:
        return None
    *others, last = operand.value.shape
    return _inside(operand, [*others, 2 * last], ("__getitem__", ((..., slice(None, None, 2)),)))


def offset(operand: Operand) -> Operand | None:
    """Makes an operand a view that starts partway into its storage, unless it is empty."""
    if operand.value.numel() == 0:
        return None
    if operand.value.dim() == 0:
        return _inside(operand, [3], ("select", (0, 1)))
    first, *others = operand.value.shape
    return _inside(operand, [first + 4, *others], ("narrow", (0, 1, first)))


def expanded(operand: Operand) -> Operand | None:
    """Makes an operand repeat one slice with a stride of 0, if it has an axis longer than 1."""
    axis = next((axis for axis, size in enumerate(operand.value.shape) if size > 1), None)
    if axis is None:
        return None
    base = operand.value.narrow(axis, 0, 1).clone(memory_format=torch.contiguous_format)
    return replace(operand, base=base, views=(("expand", tuple(operand.value.shape)),), recipe="")


LAYOUTS: dict[str, Callable[[Operand], Operand | None]] = {
    "transposed": transposed,
    "permuted": reversed_axes,
    "channels-last": channels_last,
    "stepped": stepped,
    "offset": offset,
    "expanded": expanded,
}


def cases(seeds: Seeds) -> Cases:
    """Yields an op's samples with one operand in another memory layout."""
    if traits.reads_storage(seeds.name) or traits.wants_equal_layouts(seeds.name):
        return
    candidates = [*seeds.take(_MOST_OPERANDS * 2), *_with_more_axes(seeds)]
    if seeds.category == "elementwise":
        candidates = [_with_mixed_answers(seeds, seed) for seed in candidates]
    # A reduction over everything comes out the same in any order, so one sample is not enough for those.
    repeats = len(seeds.take(2 if seeds.category in ("reduction", "normalisation", "sorting") else 1))
    layouts = {**LAYOUTS, "heads swapped": heads_swapped} if seeds.category == "attention" else LAYOUTS
    for kind, lay_out in layouts.items():
        for position in range(_MOST_OPERANDS):
            found = 0
            for seed in candidates:
                if position >= len(seed.operands) or found >= repeats:
                    continue
                operand = seed.operands[position]
                view = lay_out(operand) if kind != "expanded" or _may_repeat(seeds, seed, operand) else None
                if view and not (traits.forces_a_fused_kernel(seeds.name) and view.value.stride(-1) != 1):
                    found += 1
                    yield kind, seed.swap({operand: view})


def _with_mixed_answers(seeds: Seeds, case: Case) -> Case:
    """On random numbers a predicate gives one answer throughout, which no misreading of them would change."""
    answers = (seeds.results(case) or [None])[0]
    if not isinstance(answers, torch.Tensor) or answers.dtype != torch.bool or answers.any() != answers.all():
        return case
    operands = enumerate(seeds.data_operands(case))
    return case.swap({x: x.holding(uniform(x.value.shape, 0, 2, torch.int64, n).to(x.base.dtype)) for n, x in operands})


def _may_repeat(seeds: Seeds, case: Case, operand: Operand) -> bool:
    """Expanding repeats values, which makes a matrix singular and an index ambiguous."""
    if seeds.name in ("searchsorted", "bucketize"):  # equal values are in order
        return True
    if seeds.category in ("linalg", "optimizer") or traits.needs_structured_input(seeds.name):
        return False
    if "batch_norm" in seeds.name or "instance_norm" in seeds.name:  # running statistics are written to
        return operand is case.operands[0]
    return operand in seeds.data_operands(case) or not traits.writes_by_index(seeds.name)


def _with_more_axes(seeds: Seeds) -> list[Case]:
    """Most samples are vectors and matrices, which can't be channels-last."""
    if traits.writes_by_index(seeds.name) or traits.needs_structured_input(seeds.name):
        return []

    def image(operand: Operand) -> Operand:
        flat = operand.value.reshape(-1)
        return operand.holding(flat[torch.arange(120) * 7 % len(flat)].reshape(2, 3, 4, 5))

    grown = [
        seed.swap({x: image(x) for x in seed.operands if x.value.dim() == seed.operands[0].value.dim()})
        for seed in seeds.take(2, lambda case: case.operands and case.operands[0].value.dim() in (1, 2, 3))
    ]
    usable = seeds.category != "linalg" and not traits.trusts_its_shapes(seeds.name)
    return [case for case in grown if usable and seeds.results(case) is not None]
