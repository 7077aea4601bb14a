"""Makes an entry of a function and samples of our own."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.operands import Maker

Samples = Callable[[Maker], Iterator[Case]]

FULL_PRECISION = ("float32", "float64")
FLOATS = ("float32", "float16", "bfloat16", "float64")


def sampled_entry(
    name: str, function: Any, samples: Samples, dtypes: tuple[str, ...] = FLOATS, differentiable: bool = False
) -> Entry:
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
    """For an op that the CPU may lack, and that GPUs take only in the forms of its samples."""
    entry = sampled_entry(name, reference, samples, dtypes, differentiable)
    return replace(entry, on_device=on_device, has_narrow_contract=True)
