"""Makes operands with fresh data, the same on every run, and entries from samples of our own."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from pytest_amdgpu.base import sample_data
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry


def uniform_operand(
    shape: tuple[int, ...], low: float, high: float, dtype: torch.dtype, seed: int, requires_grad: bool = False
) -> Operand:
    """Makes an operand of seeded uniform values, with the source from which a script can make it again."""
    recipe = f"uniform({shape}, {low!r}, {high!r}, {dtype}, seed={seed})"
    return Operand(sample_data.uniform(shape, low, high, dtype, seed), (), requires_grad, recipe=recipe)


class Maker:
    """Makes operands in one dtype, each with different values."""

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


Samples = Callable[[Maker], Iterator[Case]]

FULL_PRECISION = ("float32", "float64")
FLOATS = ("float32", "float16", "bfloat16", "float64")


def sampled_entry(
    name: str, function: Any, samples: Samples, dtypes: tuple[str, ...] = FLOATS, differentiable: bool = False
) -> Entry:
    """Makes an op under test from a function and a generator of its samples."""

    def make(dtype: torch.dtype, backward: bool, limit: int | None) -> list[Case]:
        return list(itertools.islice(samples(Maker(dtype, backward)), limit))

    is_torch = getattr(torch, name, None) is function
    inplace = getattr(torch, f"{name}_", None) if is_torch else None
    public_name = name if is_torch else ""
    backward = dtypes if differentiable else ()
    return Entry(name, function, make, dtypes, backward, inplace, public_name=public_name, source="models")


def special_entry(
    name: str, reference: Any, on_device: Any, samples: Samples, dtypes: tuple[str, ...], differentiable: bool = False
) -> Entry:
    """Makes an op under test that the CPU may lack, and that GPUs take only in the forms of its samples."""
    entry = sampled_entry(name, reference, samples, dtypes, differentiable)
    return replace(entry, on_device=on_device, has_narrow_contract=True)
