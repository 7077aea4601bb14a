"""Finds the first module that overflows in half precision, even when the model's output is finite."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.modules import after_each_module

# Masks are built from the dtype's own minimum, and such a value is meant to act as an infinity.
_AS_GOOD_AS_INFINITE = 1e30


@dataclass(frozen=True)
class Extent:
    peak: float
    non_finite: int


Extents = dict[tuple[str, int], Extent]
"""By module and call, in order of completion."""


@dataclass(frozen=True)
class Overflow:
    module: str
    reference_peak: float

    def __str__(self) -> str:
        return f"{self.module} gives NaN or infinity where float32 peaks at {self.reference_peak:,.0f}"


@contextmanager
def recording_extents(model: nn.Module, extents: Extents) -> Iterator[None]:
    def record(name: str, call: int, output: object) -> None:
        tensors = [x for x in tensors_in(output) if x.is_floating_point()]
        sizes = [tensor.detach().cpu().float().abs() for tensor in tensors if tensor.numel()]
        finite = [size < _AS_GOOD_AS_INFINITE for size in sizes]
        peak = max((float(size.where(ok, 0).max()) for size, ok in zip(sizes, finite, strict=True)), default=0.0)
        extents[name, call] = Extent(peak, sum(int((~ok).sum()) for ok in finite))

    with after_each_module(model, record):
        yield


def first_overflow(reference: Extents, half: Extents) -> Overflow | None:
    """Neither the first op to give an infinity nor a float32 peak above 65504 would do: both blame healthy models."""
    for call, extent in half.items():
        if call in reference and extent.non_finite > reference[call].non_finite:
            return Overflow(call[0], reference[call].peak)
    return None
