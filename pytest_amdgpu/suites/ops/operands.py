"""Makes operands with fresh data, the same on every run."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from pytest_amdgpu.base import sample_data
from pytest_amdgpu.suites.ops.case import Case, Operand


def uniform_operand(
    shape: tuple[int, ...], low: float, high: float, dtype: torch.dtype, seed: int, requires_grad: bool = False
) -> Operand:
    recipe = f"uniform({shape}, {low!r}, {high!r}, {dtype}, seed={seed})"
    return Operand(sample_data.uniform(shape, low, high, dtype, seed), (), requires_grad, recipe=recipe)


class Maker:
    def __init__(self, dtype: torch.dtype, backward: bool) -> None:
        self.dtype, self.backward = dtype, backward
        self._seeds = itertools.count()

    def __call__(self, shape: tuple[int, ...], low: float = -2, high: float = 2, grad: bool = True) -> Operand:
        return uniform_operand(shape, low, high, self.dtype, next(self._seeds), self.backward and grad)

    def case(self, *args: Any, **kwargs: Any) -> Case:
        return Case(args, kwargs, self.backward)

    def masks(self, batch: int, heads: int, queries: int, keys: int) -> Iterator[Operand]:
        """Attention masks: padding as bool and as additive, and a bias that the batch shares."""
        keep = (torch.arange(keys) < torch.tensor([keys - 3, keys])[:batch, None]).reshape(batch, 1, 1, keys)
        yield Operand(keep)
        additive = torch.zeros(batch, 1, queries, keys, dtype=self.dtype)
        yield Operand(additive.masked_fill(~keep, torch.finfo(self.dtype).min))
        yield self((1, heads, queries, keys), grad=False)
