"""What the ops give that a GPU accumulates in their own half precision: scans, and sums made with atomics."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.numerics.host_call import HostCall
from pytest_amdgpu.numerics.scans import is_scan, serial_scan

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
        return expected * (1 + noise * torch.finfo(dtype).eps * math.sqrt(terms) / 6)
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
