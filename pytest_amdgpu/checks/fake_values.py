"""Runs a model at full size on a CPU in next to no time or memory, for recording.

A large float result is not computed: it is a tensor of the right layout over pages that are never written, which read
as zeros. Small and integer results are computed, so that samplers, masks, `item()` and shapes that depend on data work
as they can't on torch's meta device.
"""

import mmap
import re
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.numerics.call import Call, TensorSpec

LARGE = 1 << 15
"""A call is large if one of its tensors has more elements than this."""
_ALWAYS_COMPUTED = re.compile(r"sort|topk|_unsafe_view|unsafe_split\w*|set_|resize_\w*|_local_scalar_dense")
"""Zeros are no permutation, and the others make no new memory."""
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
"""MAP_NORESERVE, which lets one tensor be larger than the machine's memory. Python names it from 3.13."""
_MOST_REMEMBERED = 100_000

_results: dict[Call, Any] = {}
"""Each call's result on the meta device, whose kernels are slow. None for a call that is computed."""


def call_with_fake_values(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes the call if it is small. Otherwise returns results of the right layouts, and writes nothing."""
    tensors = tensors_in([args, kwargs])
    is_plain = all(x.is_cpu and x.layout == torch.strided and not x.is_nested for x in tensors)
    if not (_may_be_faked(op) and is_plain) or torch.device(kwargs.get("device") or "cpu").type != "cpu":
        return op(*args, **kwargs)
    is_large = any(x.numel() > LARGE for x in tensors)
    if op._schema.is_mutable:
        if is_large and tensors[0].is_floating_point() and op._opname.endswith("_"):
            return args[0] if op._schema.returns else None
        return op(*args, **kwargs)
    call = Call.of(op, args, kwargs)
    if call not in _results:
        if len(_results) > _MOST_REMEMBERED:
            _results.clear()
        _results[call] = _result_on_meta(op, args, kwargs, is_large)
    if (result := _results[call]) is None:
        return op(*args, **kwargs)
    return torch_private.tree_map_only(Tensor, _zeros_like, result)


@cache
def _may_be_faked(op: OpOverload) -> bool:
    return not (op.is_view or torch.Tag.inplace_view in op.tags or _ALWAYS_COMPUTED.fullmatch(op._opname))


def _result_on_meta(op: OpOverload, args: Any, kwargs: dict[str, Any], is_large: bool) -> Any:
    def on_meta(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    # An op with no meta kernel, or whose shape depends on its data, is computed. So is a bad call, for its own error.
    with suppress(Exception):
        meta_args, meta_kwargs = torch_private.tree_map_only(Tensor, on_meta, (args, kwargs))
        if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
            meta_kwargs["device"] = torch.device("meta")
        result = op(*meta_args, **meta_kwargs)
        if op is torch.ops.aten.convolution.default:
            result = _keeping_channels_last(result, args[:2])
        results = tensors_in(result)
        if results[0].is_floating_point() and (is_large or any(x.numel() > LARGE for x in results)):
            return result
    return None


def _keeping_channels_last(result: Tensor, operands: list[Tensor]) -> Tensor:
    """As a real convolution does, though its meta kernel does not."""
    form = _CHANNELS_LAST.get(result.dim())
    if form and any(x.is_contiguous(memory_format=form) and not x.is_contiguous() for x in operands):
        return torch.empty_like(result, memory_format=form)
    return result


def _zeros_like(meta: Tensor) -> Tensor:
    span = TensorSpec(short_name(meta.dtype), tuple(meta.shape), meta.stride()).span
    if span <= LARGE:
        return torch.zeros(span, dtype=meta.dtype, device="cpu").as_strided(meta.shape, meta.stride())
    private = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE | _NO_RESERVE}
    pages = mmap.mmap(-1, span * meta.dtype.itemsize, **private)
    return torch.frombuffer(pages, dtype=meta.dtype).as_strided(meta.shape, meta.stride())
