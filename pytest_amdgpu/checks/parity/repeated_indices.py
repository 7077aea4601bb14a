"""Writes through an index that repeats. A GPU's threads race, so any one of the values may stay, and no other."""

import math

import torch
from torch import Tensor

from pytest_amdgpu.numerics.host_call import HostCall, Violation


def settled(call: HostCall, actual: Tensor, expected: Tensor) -> Tensor | None:
    """`actual`, with the CPU's choice wherever different values compete for a place. None if none do.

    Raises Violation if such a place holds none of them.
    """
    if actual.shape != expected.shape or not expected.numel() or not (writes := _writes(call, expected.shape)):
        return None
    places, values = writes[0].flatten(), writes[1].flatten().to(actual.dtype)
    contested = places[~_same(values, expected.flatten()[places].to(actual.dtype))]
    if not contested.numel():
        return None
    result = actual.flatten().clone()
    if not torch.isin(contested, places[_same(values, result[places])]).all():
        raise Violation("keeps none of the values that were written to a repeated index")
    result[contested] = expected.flatten()[contested].to(actual.dtype)
    return result.reshape(actual.shape)


def _same(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | ((first != first) & (second != second))


def _writes(call: HostCall, shape: torch.Size) -> tuple[Tensor, Tensor] | None:
    """The flat places that the op overwrites, and the value for each. None for other ops."""
    name = call.op._opname.removesuffix("_") if call.op.namespace == "aten" else ""
    if name not in _OVERWRITING or call.first("accumulate") or call.first("reduce"):
        return None
    places = torch.arange(math.prod(shape)).reshape(shape or (1,))
    if name == "put":
        return places.take(call["index"]), call["source"]
    if name == "index_copy":
        return places.index_select(call["dim"], call["index"]), call["source"]
    if name == "scatter":
        if (source := call.first("src")) is None or not call["index"].numel():
            return None
        index, source = torch.atleast_1d(call["index"].long(), source)
        return places.gather(call["dim"], index), source[tuple(map(slice, index.shape))]
    if name.startswith("max_unpool"):
        axes = -int(name[-2])
        return places.flatten(axes).gather(-1, call["indices"].flatten(axes)), call["self"]
    places = torch.ops.aten.index(places.reshape(shape), call["indices"])
    return places, call["values"].expand(places.shape)


_OVERWRITING = (
    *("index_put", "_index_put_impl", "_unsafe_index_put", "index_copy", "put", "scatter"),
    *("max_unpool2d", "max_unpool3d"),
)
