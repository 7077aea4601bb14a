"""Turns results that may lawfully differ into values that may not: an index into what it points at, and so on."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.numerics.host_call import HostCall, Unchecked
from pytest_amdgpu.numerics.references.embedding_bag import members

# The results after these are a backend's own notes. They are judged by the backward op that uses them.
_MEANINGFUL_RESULTS = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "multilabel_margin_loss_forward", "_ctc_loss"), 1),
    **dict.fromkeys(("log_sigmoid_forward", "_weight_norm_interface", "_embedding_bag_forward_only"), 1),
    **dict.fromkeys(("_linalg_det", "_linalg_solve_ex", "linalg_lstsq", "_fused_moving_avg_obs_fq_helper"), 1),
    "_linalg_slogdet": 2,
}


def meaning_of(call: HostCall, results: list[Any]) -> list[Any]:
    name = call.op._opname if call.op.namespace == "aten" else ""
    wanted = call.first("output_mask", "grad_input_mask")
    if wanted is not None:  # a gradient that was not asked for may be anything
        return [result if asked else None for result, asked in zip(results, wanted, strict=False)]
    if name in _MEANINGS:
        return _MEANINGS[name](call, *results)
    return results[: _MEANINGFUL_RESULTS.get(name)]


def _pointed_at(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """NaN for an index that is out of range."""
    x, indices = torch.atleast_1d(x if x.is_floating_point() else x.double()), torch.atleast_1d(indices).long()
    if not indices.numel():
        return indices
    valid = (indices >= 0) & (indices < x.shape[dim])
    return x.gather(dim, indices * valid).masked_fill(~valid, math.nan)


def _reduced(call: HostCall, indices: Tensor) -> Tensor:
    x, dim = call["self"], call["dim"]
    if dim is None:
        return _pointed_at(x.flatten(), 0, indices.flatten())
    return _pointed_at(x, dim, indices if indices.dim() == x.dim() else indices.unsqueeze(dim))


def _selection(call: HostCall, values: Tensor, indices: Tensor | None = None) -> list[Tensor]:
    return [values] if indices is None else [values, _reduced(call, indices)]


def _ranking(call: HostCall, values: Tensor, indices: Tensor) -> list[Tensor]:
    if call.first("stable"):
        return [values, indices]
    dim = call["dim"]
    found = [values, _pointed_at(call["self"], dim, indices)]
    if not call.first("sorted", default=True):
        found = [each.sort(dim).values for each in found]
    repeats = torch.atleast_1d(indices).sort(dim).values.diff(dim=dim) == 0
    return [*found, repeats]


def _pooled(dims: int, call: HostCall, values: Tensor, indices: Tensor) -> list[Tensor]:
    return [values, _pointed_at(call["self"].flatten(-dims), -1, indices.flatten(-dims))]


def _bags(call: HostCall, output: Tensor, _bags: Tensor, _sizes: Tensor, indices: Tensor) -> list[Tensor | None]:
    if call["mode"] != 2:
        return [output]
    bag, counts = members(call, len(output))
    filled = torch.bincount(bag[counts], minlength=len(output)) > 0
    return [output, None, None, _pointed_at(call["weight"], 0, indices[: len(output)][filled])]


def _unique(call: HostCall, values: Tensor, inverse: Tensor, counts: Tensor | None = None) -> list[Tensor | None]:
    return [values, inverse if call["return_inverse"] else None, counts if call.first("return_counts") else None]


def _svd(call: HostCall, u: Tensor, s: Tensor, vh: Tensor) -> list[Tensor]:
    rank = s.shape[-1]
    return [s, u[..., :rank] * s.unsqueeze(-2) @ vh[..., :rank, :]] if call["compute_uv"] else [s]


def _eigh(call: HostCall, values: Tensor, vectors: Tensor) -> list[Tensor]:
    return [values, vectors * values.unsqueeze(-2) @ vectors.mH] if call["compute_v"] else [values]


def _qr(call: HostCall, q: Tensor, r: Tensor) -> list[Tensor]:
    return [r.mH @ r, q @ r] if q.numel() else [r.mH @ r]


def _not_unique(call: HostCall, *results: Tensor) -> list[Tensor]:
    raise Unchecked("its results have no fixed order")


_MEANINGS: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(("max", "min", "median", "nanmedian", "kthvalue", "mode", "cummax", "cummin"), _selection),
    **dict.fromkeys(("argmax", "argmin"), lambda call, indices: [_reduced(call, indices)]),
    **dict.fromkeys(("sort", "topk"), _ranking),
    **{
        name: partial(_pooled, dims)
        for dims in (2, 3)
        for name in (f"max_pool{dims}d_with_indices", f"adaptive_max_pool{dims}d", f"fractional_max_pool{dims}d")
    },
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"), _unique),
    **dict.fromkeys(("linalg_eig", "linalg_eigvals", "_linalg_eigvals"), _not_unique),
    "_embedding_bag": _bags,
    "_linalg_svd": _svd,
    "_linalg_eigh": _eigh,
    "linalg_qr": _qr,
}
