"""Dropout's own kernel, and random permutations."""

from collections.abc import Iterator

import torch

from pytest_amdgpu.suites.ops.case import DEVICE, Case
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.samples import Maker, sampled_entry


def entries() -> Iterator[Entry]:
    yield sampled_entry("native_dropout", torch.native_dropout, _native_dropout, differentiable=True)
    yield sampled_entry("randperm", torch.randperm, _randperm, ("int64", "float32"))


def _native_dropout(new: Maker) -> Iterator[Case]:
    for shape, p, train in (((64, 65), 0.1, True), ((4, 8, 33), 0.75, True), ((5, 5), 0.5, False), ((5,), 1.0, True)):
        yield new.case(new(shape), p, train)


def _randperm(new: Maker) -> Iterator[Case]:
    for length in (0, 1, 7, 1000):
        yield new.case(length, dtype=new.dtype, device=DEVICE)
