"""Finds the first module that overflows in half precision, even when the model's output is finite."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.modules import after_each_module
from pytest_amdgpu.checks.streams import is_capturing, wait_for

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
    """A module whose half-precision output is not finite, with how large that output is in float32."""

    module: str
    reference_peak: float

    def __str__(self) -> str:
        return f"{self.module} gives NaN or infinity where float32 peaks at {self.reference_peak:,.0f}"


@contextmanager
def recording_extents(model: nn.Module, extents: Extents) -> Iterator[None]:
    """Notes each module's largest output, and how many are not finite, within the block."""
    devices = {weight.device for weight in (*model.parameters(), *model.buffers())}

    def record(name: str, call: int, output: object) -> None:
        tensors = [x for x in tensors_in(output) if x.is_floating_point()]
        if any(is_capturing(x.device) for x in tensors):
            return
        for device in devices if any(x.is_cpu for x in tensors) else ():  # a copy may be on its way
            wait_for(device)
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


def overflowing_peak(op: OpOverload, given: Sequence[Any], made: Sequence[Tensor]) -> float:
    """Returns the largest input of an op that overflows float16, or else 0. It needs no float32 twin.

    A mask becomes minus infinity on purpose, and a division by zero is no overflow.
    """
    halves = [x for x in made if x.dtype == torch.float16 and x.layout == torch.strided and not x.is_meta]
    if not halves or op.is_view or "empty" in op._opname or is_capturing(halves[0].device):
        return 0.0
    results = [x.detach().cpu() for x in halves]
    if not any(x.isposinf().any() or ("mm" in op._opname and x.isinf().any()) for x in results):
        return 0.0
    inputs = [torch.as_tensor(x).detach().cpu().double().abs() for x in given if isinstance(x, Tensor | float)]
    is_pole = any(name in op._opname for name in ("div", "reciprocal", "rsqrt")) and not all(x.all() for x in inputs)
    peak = max((float(x.max()) for x in inputs if x.numel()), default=0.0)
    return peak if peak < _AS_GOOD_AS_INFINITE and not is_pole else 0.0
