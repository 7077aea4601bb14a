"""Models what rounding between the steps of a composite op, or of a gradient formula, can do to its result."""

import math
from collections.abc import Callable
from typing import Any

import torch

from pytest_amdgpu.checks.tracing import PlainDispatchMode
from pytest_amdgpu.ops.case import leaves
from pytest_amdgpu.ops.tolerance import PRECISIONS
from pytest_amdgpu.torch_private import OpOverload


def shortened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds float64 values to about as many digits as `dtype` has."""
    if tensor.dtype != torch.float64 or tensor.layout != torch.strided:
        return tensor
    unit = PRECISIONS[dtype].jitter / 2 if dtype == torch.float64 else torch.finfo(dtype).eps
    dropped = 52 + round(math.log2(unit))
    bits = (tensor.view(torch.int64) + (1 << (dropped - 1))) & -(1 << dropped)
    return torch.where(tensor.isfinite(), bits.view(torch.float64), tensor)


class RoundEveryOp(PlainDispatchMode):
    """In a float64 run, jitters each result that `dtype` could not hold. Copies and selections stay exact."""

    def __init__(self, dtype: torch.dtype, jitter: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._dtype, self._jitter = dtype, jitter

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        for tensor in leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor._is_zerotensor():
                self._round(torch.view_as_real(tensor) if tensor.is_complex() and not tensor.is_conj() else tensor)
        return result

    def _round(self, tensor: torch.Tensor) -> None:
        if tensor.dtype != torch.float64 or tensor.is_neg():
            return
        overflows = tensor.abs() > torch.finfo(self._dtype).max
        inexact = (shortened(tensor, self._dtype) != tensor) | overflows
        if inexact.any():
            moved = torch.where(overflows, tensor * math.inf, shortened(self._jitter(tensor), self._dtype))
            tensor.data.copy_(torch.where(inexact, moved, tensor))
