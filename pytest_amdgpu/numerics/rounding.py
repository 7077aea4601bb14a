"""What rounding can do to a result on a conforming device. Tolerances grow by what these models move a reference.

`jittered` moves inputs, and `inside_a_kernel` the steps of a fused kernel's reference. `RoundEveryOp` rounds between
the steps of one op in float64, and `RoundingNoise` between those of a whole model in its own dtypes. Scans and atomic
sums are really run in their own dtype, since their error is biased.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import leaves, tensors_in
from pytest_amdgpu.numerics.host_call import HostCall
from pytest_amdgpu.numerics.tracing import PlainDispatchMode

FLOAT64_JITTER = 1e-13
"""Stands for an ulp of float64, whose special functions on the CPU are far less accurate than that."""
_LEAST_INNER_ROUNDING = 1e-5
"""cuDNN's float32 recurrent networks are this far off."""


def jittered(tensor: Tensor, size: float, generator: torch.Generator) -> Tensor:
    """Moves each element up or down, by between a half and the whole of `size` times itself."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.layout != torch.strided:
        return tensor
    noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device="cpu").sub_(0.5)
    return tensor * noise.add_(noise.sign(), alpha=0.5).to(tensor.dtype.to_real()).mul_(size).add_(1)


def flushed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Replaces the values that are denormal in `dtype` with zeros, as a GPU may."""
    return tensor.masked_fill(tensor.abs() < torch.finfo(dtype).tiny, 0)


def inside_a_kernel(
    dtype: torch.dtype, generator: torch.Generator, exact: Tensor, in_accumulator: bool = False, flushes: bool = False
) -> Tensor:
    """Rounds a reference's intermediate value and its gradient to `dtype`, a little differently each time."""
    if in_accumulator:
        dtype = torch.promote_types(dtype, torch.float32)
    amplitude = max(torch.finfo(dtype).eps / 2, 1e-9 if dtype == torch.float64 else _LEAST_INNER_ROUNDING)

    def round_once(x: Tensor) -> Tensor:
        noise = torch.rand(x.shape, generator=generator, dtype=x.dtype) * 2 - 1
        rounded = (x * (1 + amplitude * noise)).to(dtype).to(x.dtype)
        return flushed(rounded, dtype) if flushes else rounded

    result = exact - exact.detach() + round_once(exact.detach())
    if result.requires_grad:
        result.register_hook(round_once)
    return result


_DEVIATIONS = {torch.float16: 0.4, torch.bfloat16: 0.4, torch.float32: 4.0, torch.float64: 4.0}
"""What rounding does to one op, in eps. Half-precision kernels work in float32 and round once; others, every term."""
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_DISTINCT_ERRORS = 1021
# These only move or select values, so they are exact on every device.
_EXACT = re.compile(
    r"copy|clone|unsafe|empty|_like$|^new_|^lift|fill|^(cat|stack|repeat|flip|roll|tri[lu]|where|gather|embedding)$"
    r"|^index(_select|_put)?$|^(masked_)?select|^slice|scatter$|_pad(\dd|_nd)$|nearest\w*\dd$|shuffle$|max_pool"
    r"|^(a?max|a?min|aminmax|maximum|minimum|sort|topk|kthvalue|median|neg|abs)$|^(relu|threshold|clamp|hardtanh)"
)


class RoundingNoise(PlainDispatchMode):
    """Moves each computed value by a rounding error. Equal values move alike, and whole numbers stay."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self._errors = torch.randn(_DISTINCT_ERRORS, generator=generator, dtype=torch.float32, device="cpu")

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if not is_view and not _EXACT.search(func._opname.removesuffix("_")):
            with torch_private.without_autocast():
                for tensor in tensors_in(result):
                    if tensor.is_cpu and tensor.layout == torch.strided and not tensor._is_zerotensor():
                        self._move(torch.view_as_real(tensor.data.resolve_conj()) if tensor.is_complex() else tensor)
        return result

    def _move(self, tensor: Tensor) -> None:
        if tensor.dtype not in _DEVIATIONS or tensor.is_nested:
            return
        values, limits = tensor.data, torch.finfo(tensor.dtype)
        errors = self._errors[(values.view(_BITS[values.element_size()]) % _DISTINCT_ERRORS).long()]
        moved = values + values * (errors * _DEVIATIONS[values.dtype] * limits.eps)
        sizes = values.abs()
        counts = (values == values.round()) & (sizes < 0.125 / limits.eps)  # larger values are whole by chance
        masks = sizes > limits.max / 2
        values.copy_(torch.where(counts | masks, values, moved))


Combine = Callable[[Tensor, Tensor], Tensor]

_STEPS: dict[str, tuple[Combine, numpy.ufunc]] = {
    "cumsum": (torch.add, numpy.add),
    "cumprod": (torch.mul, numpy.multiply),
    "logcumsumexp": (torch.logaddexp, numpy.logaddexp),
}


def is_scan(name: str) -> bool:
    return name in _STEPS


def scan_error(name: str, values: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """For each element, the most that a serial or a tree scan in `dtype` has been off up to there.

    The scans are really run, since their error is biased: a large total stops taking in small terms.
    """
    if values.dim() == 0 or values.numel() == 0:
        return torch.zeros(values.shape, dtype=torch.float64)
    rows = values.movedim(dim, 0).to(dtype).contiguous()
    exact: Tensor = getattr(torch, name)(rows.double(), 0)
    # A product's error is a share of it, while a sum keeps its error when it passes through zero.
    unit = exact.abs() if name == "cumprod" else torch.ones(())
    errors = [(scan(name, rows) - exact).abs() / unit for scan in (serial_scan, _tree)]
    worst = torch.maximum(*(error.nan_to_num(0, torch.inf).where(exact.isfinite(), 0) for error in errors))
    return (worst.cummax(0)[0] * unit).nan_to_num(0, torch.inf).movedim(0, dim)


def serial_scan(name: str, rows: Tensor) -> Tensor:
    """Along the first dimension, rounding the total after each term."""
    combine, in_numpy = _STEPS[name]
    if rows.dtype != torch.bfloat16:  # which numpy lacks
        with numpy.errstate(all="ignore"):
            return torch.from_numpy(in_numpy.accumulate(rows.numpy(), axis=0))
    totals = [rows[0]]
    for row in rows[1:].unbind():
        totals.append(combine(totals[-1], row))
    return torch.stack(totals)


def _tree(name: str, rows: Tensor) -> Tensor:
    totals, reach = rows.clone(), 1
    while reach < len(totals):
        totals[reach:] = _STEPS[name][0](totals[:-reach], totals[reach:])
        reach *= 2
    return totals


_NEVER_EXACT = re.compile(
    r"a?(sin|cos|tan)h?|atan2|sinc|exp(2|m1)?|log(2|10|1p)?|erfc?|sigmoid|rsqrt|lgamma|digamma|log(add|sum|cumsum)exp2?"
    r"|mean|(var|std)(_mean)?|.*(avg_pool|softmax|attention).*"
)
"""Approximations, and ops of several steps. Where a dtype happens to hold their result, a GPU may still miss it."""
_IN_STEPS = re.compile(r".*(batch|layer|group)_norm.*|logsumexp|log_softmax")
"""They subtract a rounded mean, or take the log of a rounded sum, which no change to inputs or results imitates."""


def shortened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds float64 values to about as many digits as `dtype` has."""
    if tensor.dtype != torch.float64 or tensor.layout != torch.strided:
        return tensor
    unit = FLOAT64_JITTER / 2 if dtype == torch.float64 else torch.finfo(dtype).eps
    dropped = 52 + round(math.log2(unit))
    bits = (tensor.view(torch.int64) + (1 << (dropped - 1))).bitwise_and_(-(1 << dropped))
    return torch.where(tensor.isfinite(), bits.view(torch.float64), tensor)


class RoundEveryOp(PlainDispatchMode):
    """A dispatch mode for a float64 run, which jitters each result that a kernel in `dtype` would round.

    Copies and selections stay exact.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        jitter: Callable[[Tensor], Tensor],
        generator: torch.Generator,
        scan_errors: dict[tuple[object, ...], Tensor],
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
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor._is_zerotensor():
                real = torch.view_as_real(tensor) if tensor.is_complex() and not tensor.is_conj() else tensor
                self._round(real, always)
        return result

    def _in_steps(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in torch_private.decompositions:
            with contextlib.suppress(TypeError), self:  # one of them takes no missing weight
                return torch_private.decompositions[func](*args, **kwargs)
        return func(*args, **kwargs)

    def _drift(self, scan: str, values: Tensor, dim: int) -> Tensor | None:
        if values.dtype != torch.float64 or self._dtype == torch.float64:
            return None
        key = next(self._scans), scan, values.shape
        if key not in self._scan_errors:
            self._scan_errors[key] = scan_error(scan, values, dim, self._dtype)
        # Of one sign and of varying size, so that it cancels neither in a later sum nor in a later difference.
        sign = 1 if torch.rand((), generator=self._generator) < 0.5 else -1
        return self._scan_errors[key] * torch.rand(values.shape, generator=self._generator) * 2 * sign

    def _round(self, tensor: Tensor, always: bool) -> None:
        if tensor.dtype != torch.float64 or tensor.is_neg():
            return
        overflows = tensor.abs() > torch.finfo(self._dtype).max
        inexact = None if always else (shortened(tensor, self._dtype) != tensor) | overflows
        if inexact is None or inexact.any():
            moved = shortened(self._jitter(tensor), self._dtype)
            moved = torch.where(overflows, tensor * math.inf, moved) if overflows.any() else moved
            tensor.data.copy_(moved if inexact is None else torch.where(inexact, moved, tensor))


_SPREADING_BACKWARD = re.compile(r"(upsample_(linear|bi|tri)|_pad\dd|grid_sampler|adaptive_\w+_pool|pool3d).*backward")
# An output of bilinear interpolation has four neighbours.
_NEIGHBOURS = 4


def in_own_dtype(call: HostCall, expected: Tensor, generator: torch.Generator) -> Tensor | None:
    """The op's first result, from a total that is rounded after each term. None for other ops."""
    name, dtype = call.op._opname.removesuffix("_"), call["precision"]
    if dtype not in (torch.float16, torch.bfloat16) or not expected.numel():
        return None
    scan = name.removeprefix("_")
    if is_scan(scan) and call["self"].dim() and call["self"].dtype == (call.first("dtype") or dtype):
        return serial_scan(scan, call["self"].movedim(call["dim"], 0).contiguous()).movedim(0, call["dim"])
    if terms := _terms_per_gradient(name, call, expected):
        noise = torch.randn(expected.shape, generator=generator, dtype=expected.dtype)
        sizes = expected.abs().clamp(min=torch.finfo(dtype).tiny)  # denormals are rounded as coarsely as that
        return expected + sizes * noise * torch.finfo(dtype).eps * math.sqrt(terms) / 6
    if scattered := _scattered(name, call):
        places, terms_in_order = (each.flatten() for each in scattered)
        order = torch.randperm(len(places), generator=generator)
        # In one dimension the CPU too adds term by term.
        total: Tensor = call["self"].flatten().index_add(0, places[order], terms_in_order[order])
        return total.reshape(call["self"].shape)
    return None


def _terms_per_gradient(name: str, call: HostCall, expected: Tensor) -> float:
    if _SPREADING_BACKWARD.search(name):
        return _NEIGHBOURS * max(1.0, float(call["grad_output"].numel()) / expected.numel())
    if name in ("_embedding_bag_backward", "_embedding_bag_dense_backward"):
        return float(torch.bincount(call["indices"]).max())
    return 0.0


def _scattered(name: str, call: HostCall) -> tuple[Tensor, Tensor] | None:
    """Each term of an op that adds into chosen places, with its place."""
    if name not in ("index_add", "scatter_add", "scatter_reduce", "index_put", "_index_put_impl"):
        return None
    places: Any = torch.arange(call["self"].numel()).reshape(call["self"].shape)
    if name == "index_add":
        return places.index_select(call["dim"], call["index"]), call["source"] * call["alpha"]
    if name == "scatter_add" or (name == "scatter_reduce" and call["reduce"] == "sum" and call["include_self"]):
        return places.gather(call["dim"], call["index"]), call["src"][tuple(map(slice, call["index"].shape))]
    if call.first("accumulate"):
        places = torch.ops.aten.index(places, call["indices"])
        return places, call["values"].expand(places.shape)
    return None
