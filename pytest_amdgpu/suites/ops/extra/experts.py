"""The grouped product of a mixture of experts."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.samples import FLOATS, Maker, special_entry


def entries() -> Iterator[Entry]:
    if hasattr(torch, "_grouped_mm"):
        yield special_entry(
            "_grouped_mm", product_by_expert, grouped_product, _samples, FLOATS[:3], differentiable=True
        )


def product_by_expert(tokens: Tensor, experts: Tensor, counts: tuple[int, ...] | None) -> Tensor:
    wide = tokens.double() if tokens.dtype == torch.float64 else tokens.float()
    if counts is None:
        return (wide @ experts.to(wide.dtype).mT).to(tokens.dtype)
    parts = [part @ expert.to(wide.dtype).T for part, expert in zip(wide.split(counts), experts, strict=True)]
    return torch.cat(parts).to(tokens.dtype)


def grouped_product(tokens: Tensor, experts: Tensor, counts: tuple[int, ...] | None) -> Tensor:
    ends = None if counts is None else torch.tensor(counts).cumsum(0).int().to(tokens.device)
    return torch._grouped_mm(tokens, experts.mT, offs=ends)


def _samples(new: Maker) -> Iterator[Case]:
    routings = [(16, 48, 32), (64, *[16] * 63)]
    if not new.backward:  # there the counts are an inner length, which kernels want aligned
        routings += [(5, 0, 131, 1, 0), (1, 0, 0, 1)]
    for counts, (inner, columns) in zip(routings, itertools.cycle([(256, 144), (64, 32)])):
        yield new.case(new((sum(counts), inner)), new((len(counts), columns, inner), -0.5, 0.5), counts)
    yield new.case(new((4, 32, 64)), new((4, 48, 64), -0.5, 0.5), None)
