"""The route `pieces`: splits a call that is too large for its kernel, and joins the results."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.numerics.portable import common_name
from pytest_amdgpu.workarounds.matching import Named, by_name
from pytest_amdgpu.workarounds.rules import Shapes

Cut = tuple[dict[str, int], int | None]
"""The axis of each argument that is split, and that on which the results are joined. None adds them up."""

_TAKES_A_BATCH = re.compile(r"convolution|(_?adaptive_)?avg_pool\dd|upsample_\w+\dd|(re\w+_pad\dd)|grid_sampler_\dd")
_ALONG_ONE_AXIS = ("_softmax", "_log_softmax", "cumsum", "cumprod")


def in_pieces(op: OpOverload, args: Any, kwargs: Named, largest: Shapes) -> Any:
    """Runs a call in parts that are no larger than `largest`.

    Raises NotImplementedError if the call is too large on an axis that can't be split.
    """
    named = by_name(op, args, kwargs)
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor) and x.dim()}
    if torch.Tag.pointwise in op.tags:
        tensors = dict(zip(tensors, torch.broadcast_tensors(*tensors.values()), strict=True))
    elif op._opname == "addmm":
        tensors["self"] = named["self"].expand(len(named["mat1"]), named["mat2"].shape[1])
    excess = {
        (name, axis): most
        for name, x in tensors.items()
        if len(limit := largest.get(common_name(name), ())) == x.dim()
        for axis, most in enumerate(limit)
        if x.shape[axis] > most
    }
    if not excess:
        if any(len(largest.get(common_name(name), x.shape)) > x.dim() for name, x in tensors.items()):
            raise NotImplementedError("no size is known to work for this rank")
        return op(*args, **kwargs)
    for axes, joined in _cuts(op, named, tensors):
        if sizes := [excess[place] for place in axes.items() if place in excess]:
            parts = zip(*(tensors[name].split(min(sizes), axis) for name, axis in axes.items()), strict=True)
            calls = (named | {name: x.contiguous() for name, x in zip(axes, part, strict=True)} for part in parts)
            positional = [a.name for a in op._schema.arguments if not a.kwarg_only and a.name in named]
            results = [in_pieces(op, [call.pop(name) for name in positional], call, largest) for call in calls]
            return functools.reduce(torch.add, results) if joined is None else torch.cat(results, joined)
    raise NotImplementedError("it is too large on an axis that can't be split")


def _cuts(op: OpOverload, named: Named, tensors: dict[str, Tensor]) -> Iterator[Cut]:
    name, (first, x) = op._opname, next(iter(tensors.items()))
    if name in ("mm", "bmm"):
        yield from [({"self": 0, "mat2": 0}, 0)] * (name == "bmm")
        rows, columns = x.dim() - 2, x.dim() - 1
        yield from [({"self": rows}, rows), ({"mat2": columns}, columns), ({"self": columns, "mat2": rows}, None)]
    elif name == "addmm":
        yield from [({"self": 0, "mat1": 0}, 0), ({"self": 1, "mat2": 1}, 1)]
    elif torch.Tag.pointwise in op.tags:
        yield from ((dict.fromkeys(tensors, axis), axis) for axis in range(x.dim()))
    elif name in _ALONG_ONE_AXIS:
        yield from (({first: axis}, axis) for axis in range(x.dim()) if axis != named["dim"] % x.dim())
    elif name == "sum":
        summed = {axis % x.dim() for axis in named.get("dim") or range(x.dim())}
        for axis in range(x.dim()):
            dropped = 0 if named.get("keepdim") else sum(other < axis for other in summed)
            yield {first: axis}, None if axis in summed else axis - dropped
    elif name == "scaled_dot_product_attention" and named.get("attn_mask") is None and x.dim() > 3:
        yield dict.fromkeys(("query", "key", "value"), 0), 0
    elif _TAKES_A_BATCH.fullmatch(name):
        yield dict.fromkeys({first, "grid"} & tensors.keys(), 0), 0
