"""Models what rounding between the steps of a composite op, or of a gradient formula, can do to its result."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.numerics.scans import is_scan, scan_error
from pytest_amdgpu.numerics.tracing import PlainDispatchMode
from pytest_amdgpu.suites.ops.tolerance import PRECISIONS

_NEVER_EXACT = re.compile(
    r"a?(sin|cos|tan)h?|atan2|sinc|exp(2|m1)?|log(2|10|1p)?|erfc?|sigmoid|rsqrt|lgamma|digamma|log(add|sum|cumsum)exp2?"
    r"|mean|(var|std)(_mean)?|.*(avg_pool|softmax|attention).*"
)
"""Approximations, and ops of several steps. Where a dtype happens to hold their result, a GPU may still miss it."""
_IN_STEPS = re.compile(r".*(batch|layer|group)_norm.*|logsumexp|log_softmax")
"""They subtract a rounded mean, or take the log of a rounded sum, which no change to inputs or results imitates."""


def shortened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds float64 values to about as many digits as `dtype` has."""
    if tensor.dtype != torch.float64 or tensor.layout != torch.strided:
        return tensor
    unit = PRECISIONS[dtype].jitter / 2 if dtype == torch.float64 else torch.finfo(dtype).eps
    dropped = 52 + round(math.log2(unit))
    bits = (tensor.view(torch.int64) + (1 << (dropped - 1))).bitwise_and_(-(1 << dropped))
    return torch.where(tensor.isfinite(), bits.view(torch.float64), tensor)


class RoundEveryOp(PlainDispatchMode):
    """In a float64 run, jitters each result that a kernel in `dtype` would round. Copies and selections stay exact."""

    def __init__(
        self,
        dtype: torch.dtype,
        jitter: Callable[[torch.Tensor], torch.Tensor],
        generator: torch.Generator,
        scan_errors: dict[tuple[object, ...], torch.Tensor],
    ) -> None:
        """`scan_errors` is shared by the runs of one case, since they are slow to find."""
        super().__init__()
        self._dtype, self._jitter, self._generator, self._scan_errors = dtype, jitter, generator, scan_errors
        self._scans = itertools.count()

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func._opname.strip("_"), kwargs or {}
        drift = self._drift(name, *args[:2]) if is_scan(name) else None
        result = self._in_steps(func, args, kwargs) if _IN_STEPS.fullmatch(name) else func(*args, **kwargs)
        if func.is_view:
            return result
        if drift is not None and result.dtype == torch.float64:
            result.data.add_(drift)
        always = _NEVER_EXACT.fullmatch(name) is not None
        for tensor in leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor._is_zerotensor():
                real = torch.view_as_real(tensor) if tensor.is_complex() and not tensor.is_conj() else tensor
                self._round(real, always)
        return result

    def _in_steps(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in torch_private.decompositions:
            with contextlib.suppress(TypeError), self:  # one of them takes no missing weight
                return torch_private.decompositions[func](*args, **kwargs)
        return func(*args, **kwargs)

    def _drift(self, scan: str, values: torch.Tensor, dim: int) -> torch.Tensor | None:
        if values.dtype != torch.float64 or self._dtype == torch.float64:
            return None
        key = next(self._scans), scan, values.shape
        if key not in self._scan_errors:
            self._scan_errors[key] = scan_error(scan, values, dim, self._dtype)
        # Of one sign and of varying size, so that it cancels neither in a later sum nor in a later difference.
        sign = 1 if torch.rand((), generator=self._generator) < 0.5 else -1
        return self._scan_errors[key] * torch.rand(values.shape, generator=self._generator) * 2 * sign

    def _round(self, tensor: torch.Tensor, always: bool) -> None:
        if tensor.dtype != torch.float64 or tensor.is_neg():
            return
        overflows = tensor.abs() > torch.finfo(self._dtype).max
        inexact = None if always else (shortened(tensor, self._dtype) != tensor) | overflows
        if inexact is None or inexact.any():
            moved = shortened(self._jitter(tensor), self._dtype)
            moved = torch.where(overflows, tensor * math.inf, moved) if overflows.any() else moved
            tensor.data.copy_(moved if inexact is None else torch.where(inexact, moved, tensor))
