"""In-place and out= forms, also into views, and whether a result shares its input's memory."""

from dataclasses import replace
from typing import Any

import torch

from pytest_amdgpu.numerics.compare import identical
from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.execution import CPU, call, place
from pytest_amdgpu.suites.ops.families import layout
from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds

_VIEWS = (layout.offset, layout.stepped, layout.transposed)


def cases(seeds: Seeds) -> Cases:
    """Yields an op's in-place and `out=` calls, and those that show how it shares memory."""
    if seeds.backward or traits.reads_storage(seeds.name):
        return
    if seeds.entry.inplace:
        yield from _in_place(seeds)
    if seeds.entry.supports_out:
        yield from _with_out(seeds)
    if seeds.category == "movement" and not seeds.entry.invariants.outputs:
        for seed in seeds.take(2, lambda case: _has_distinct_elements(seeds, case)):
            yield "aliasing", replace(seed, form="write_through")
    if seeds.category in ("elementwise", "matmul"):
        for seed in seeds.take(1, lambda case: len(_alike(case)) > 1):
            first, *others = _alike(seed)
            if not traits.counts_with_its_values(seeds.name):
                yield "one tensor twice", seed.swap(dict.fromkeys(others, first))


def _in_place(seeds: Seeds) -> Cases:
    def fits(case: Case) -> bool:
        # The CPU resizes `self` in some in-place ops where it should refuse.
        results = seeds.results(case) or [None]
        first = case.operands[0].value if case.operands else None
        keeps_shape = first is not None and getattr(results[0], "shape", first.shape) == first.shape
        return (keeps_shape or seeds.exact) and seeds.results(replace(case, form="inplace")) is not None

    chosen = [replace(seed, form="inplace") for seed in seeds.take(3, fits)]
    for case in chosen:
        yield "in-place", case
    for case in chosen[:1]:
        for lay_out in _VIEWS:
            if view := lay_out(case.operands[0]):
                yield "in-place into a view", case.swap({case.operands[0]: view})


def _with_out(seeds: Seeds) -> Cases:
    for number, seed in enumerate(seeds.take(2)):
        results = seeds.results(seed) or []
        if not results or not all(isinstance(r, torch.Tensor) and r.layout == torch.strided for r in results):
            continue
        # Not zeros: a kernel that adds to its output, or skips part of it, has to show.
        outs = [Operand(torch.full(result.shape, 3, dtype=result.dtype)) for result in results]
        yield "out=", _into(seed, outs)
        if number == 0:
            yield "out= to be resized", _into(seed, [Operand(out.base.new_empty(0)) for out in outs])
            for lay_out in _VIEWS:
                views = [lay_out(out) or out for out in outs]
                if views != outs and _writes_in_place(seeds, _into(seed, views)):
                    yield "out= into a view", _into(seed, views)


def _into(case: Case, outs: list[Operand]) -> Case:
    return replace(case, kwargs={**case.kwargs, "out": outs[0] if len(outs) == 1 else tuple(outs)})


def _writes_in_place(seeds: Seeds, case: Case) -> bool:
    """Some of the CPU's own kernels restride or overrun a strided `out`, and are then no reference."""
    placed = place(case, CPU)
    if not seeds.may_try(case):
        return False
    try:
        call(seeds.entry, case, placed)
    except Exception:
        return False
    for operand in (x for x in case.operands if x.views):
        tensor, around, before = placed.tensors[operand], placed.bases[operand].clone(), operand.base.clone()
        operand.view_of(around).zero_()
        operand.view_of(before).zero_()
        if tensor.stride() != operand.value.stride() or not identical(around, before):
            return False
    return True


def _has_distinct_elements(seeds: Seeds, case: Case) -> bool:
    result: Any = (seeds.results(case) or [None])[0]
    if not isinstance(result, torch.Tensor) or result.layout != torch.strided or not case.operands:
        return False
    return result.numel() > 0 and 0 not in result.stride()


def _alike(case: Case) -> list[Operand]:
    first = case.operands[0].value if case.operands else None
    return [
        x for x in case.operands if first is not None and (x.value.shape, x.value.dtype) == (first.shape, first.dtype)
    ]
