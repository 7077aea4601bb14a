"""Turns an aten op's results into values that every correct device agrees on: an index into what it points at, say."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.numerics import invariants
from pytest_amdgpu.numerics.host_call import HostCall, Unchecked, Violation
from pytest_amdgpu.numerics.references.embedding_bag import members

# The results after these are a backend's own notes. They are judged by the backward op that uses them.
_MEANINGFUL_RESULTS = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "multilabel_margin_loss_forward", "_ctc_loss"), 1),
    **dict.fromkeys(("log_sigmoid_forward", "_weight_norm_interface", "_embedding_bag_forward_only"), 1),
    **dict.fromkeys(("_linalg_det", "_linalg_solve_ex", "linalg_lstsq", "_fused_moving_avg_obs_fq_helper"), 1),
    "_embedding_bag": 1,
    "_linalg_slogdet": 2,
}


_UNIQUES = ("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")


def specified(call: HostCall, results: list[Any]) -> list[Any]:
    """The results that every backend has to give. One that was not asked for may be anything."""
    wanted = call.first("output_mask", "grad_input_mask")
    if call.first("values_only"):
        return results[:1]
    if _name(call) in _UNIQUES:
        wanted = True, call["return_inverse"], call.first("return_counts")
    elif _name(call) in ("_linalg_svd", "_linalg_eigh") and not call.first("compute_uv", "compute_v"):
        wanted = (False, True) if _name(call) == "_linalg_svd" else (True,)
    if wanted is not None:
        return [result if asked else None for result, asked in zip(results, wanted, strict=False)]
    return results[: _MEANINGFUL_RESULTS.get(_name(call))]


def meaning_of(call: HostCall, results: list[Any]) -> list[Any]:
    """Converts a call's results to the form in which they are compared.

    Raises RuntimeError for an index that is out of range.
    """
    meaning = _MEANINGS.get(_name(call))
    return meaning(call, *results) if meaning and not call.first("values_only") else specified(call, results)


def _name(call: HostCall) -> str:
    return str(call.op._opname) if call.op.namespace == "aten" else ""


def _invariants(function: Callable[..., invariants.Quantities], call: HostCall, *results: Tensor) -> list[Tensor]:
    """The values come first, so that a wrong one is named as the op's first result."""
    given = {name: call.first(name) for name in ("dim", "sorted", "stable")}
    if pooling := re.search(r"pool(\d)d", _name(call)):
        given["spatial_dims"] = int(pooling[1])
    quantities = function(list(results), call["self"], {name: x for name, x in given.items() if x is not None})
    return [quantities[name] for name in sorted(quantities, key=lambda name: name != "the values")]


def _position_of_extreme(call: HostCall, indices: Tensor) -> list[Tensor]:
    if call["dim"] is None:
        return [call["self"].flatten().gather(0, indices.flatten())]
    return _invariants(invariants.selection, call, indices, indices)[1:]


def _bags(call: HostCall, output: Tensor, _bags: Tensor, _sizes: Tensor, indices: Tensor) -> list[Tensor | None]:
    if call["mode"] != 2:
        return [output]
    bag, counts = members(call, len(output))
    filled = torch.bincount(bag[counts], minlength=len(output)) > 0
    return [output, None, None, call["weight"].gather(0, indices[: len(output)][filled].long())]


def _factors(function: Callable[..., invariants.Quantities], call: HostCall, *results: Tensor) -> list[Any]:
    """The values and the product. A large matrix's vectors are less orthogonal than the tolerance, on any device."""
    if not call.first("compute_uv", "compute_v"):
        return specified(call, list(results))
    values, product, *_ = function(list(results), call["A"], {}).values()
    return [values.to(call["A"].dtype.to_real()), product.to(call["A"].dtype)]


def _qr(call: HostCall, q: Tensor, r: Tensor) -> list[Tensor]:
    """Not |R|, as in the ops suite: a model's matrix may lack full rank, and then that is not unique."""
    return [r.mH @ r, q @ r] if q.numel() else [r.mH @ r]


def _not_unique(call: HostCall, *results: Tensor) -> list[Tensor]:
    raise Unchecked("its results have no fixed order")


_SELECTIONS = ("max", "min", "median", "nanmedian", "kthvalue", "cummax", "cummin")
_POOLINGS = ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d")
_MEANINGS: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(_SELECTIONS, partial(_invariants, invariants.selection)),
    **dict.fromkeys(("argmax", "argmin"), _position_of_extreme),
    **dict.fromkeys(("sort", "topk"), partial(_invariants, invariants.ordering)),
    **{name.format(dims): partial(_invariants, invariants.pooled_maximum) for name in _POOLINGS for dims in (2, 3)},
    **dict.fromkeys(("linalg_eig", "linalg_eigvals", "_linalg_eigvals"), _not_unique),
    "mode": partial(_invariants, invariants.mode),
    "_embedding_bag": _bags,
    "_linalg_svd": partial(_factors, invariants.linalg_svd),
    "_linalg_eigh": partial(_factors, invariants.eigh),
    "linalg_qr": _qr,
}


def settled(call: HostCall, actual: Tensor, expected: Tensor) -> Tensor | None:
    """Gives `actual` the CPU's choice wherever different values compete for a place, or returns None if none do.

    A GPU's threads race, so any one of them may stay. Raises Violation if such a place holds none of them.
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
    name = _name(call).removesuffix("_")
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
