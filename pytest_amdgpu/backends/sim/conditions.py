"""When a planted fault strikes."""

import math
from collections.abc import Callable
from pathlib import Path

import torch

from pytest_amdgpu.backends.sim.call import Call


def _any_input(test: Callable[[torch.Tensor], object]) -> Callable[[Call], bool]:
    return lambda call: any(bool(test(tensor)) for tensor in call.inputs)


def _any_float(test: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Call], bool]:
    return _any_input(lambda tensor: tensor.is_floating_point() and test(tensor).any())


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def _once(call: Call, marker: str) -> bool:
    """True one time only, across all processes that name the same file."""
    first = not Path(marker).exists()
    Path(marker).touch()
    return first


def _of_attention(test: Callable[[torch.Tensor, torch.Tensor], object]) -> Callable[[Call], bool]:
    """The test takes the queries and the keys."""
    return lambda call: {"query", "key"} <= call.named.keys() and bool(test(call.named["query"], call.named["key"]))


def _hides_a_row(call: Call) -> bool:
    mask = call.named.get("attn_mask", call.named.get("attn_bias"))
    return mask is not None and bool((mask.isneginf() if mask.is_floating_point() else ~mask).all(-1).any())


def _ignores_a_target(call: Call) -> bool:
    return "ignore_index" in call.named and bool((call.named["target"] == call.named["ignore_index"]).any())


def _product_above(dims: slice) -> Callable[[Call, str], bool]:
    return lambda call, above: any(math.prod(tensor.shape[dims]) > int(above) for tensor in call.inputs)


CONDITIONS: dict[str, Callable[..., bool]] = {
    "always": lambda call: True,
    "once": _once,
    "dtype": lambda call, name: any(tensor.dtype == getattr(torch, name) for tensor in call.inputs),
    "mixed": lambda call: len({tensor.dtype for tensor in call.inputs if tensor.dim()}) > 1,
    "transposed": _any_input(lambda t: t.dim() > 1 and min(t.shape[-2:]) > 1 and 0 < t.stride(-2) < t.stride(-1)),
    "stepped": _any_input(lambda t: t.numel() > 1 and min(t.stride()) > 1),
    "offset": _any_input(lambda t: t.storage_offset()),
    "expanded": _any_input(_is_expanded),
    "channels_last": _any_input(_is_channels_last),
    "inplace": lambda call: call.op._opname.endswith("_"),
    "out": lambda call: any(argument.is_out for argument in call.op._schema.arguments),
    "into_view": lambda call: any(t.storage_offset() or not t.is_contiguous() for t in call.written),
    "nan": _any_float(torch.isnan),
    "inf": _any_float(torch.isinf),
    "zero": _any_float(lambda t: t == 0),
    "tiny": _any_float(lambda t: (t != 0) & (t.abs() < 1e-5)),
    "far": _any_float(lambda t: t.isfinite() & (t.abs() > 80)),
    "all_false": _any_input(lambda t: t.dtype == torch.bool and t.numel() > 1 and not t.any()),
    "empty": _any_input(lambda t: t.numel() == 0),
    "scalar": _any_input(lambda t: t.dim() == 0),
    "rank": lambda call, above: any(tensor.dim() > int(above) for tensor in call.inputs),
    "length": lambda call, above: any(size > int(above) for tensor in call.inputs for size in tensor.shape),
    "size": lambda call, size: any(int(size) in tensor.shape for tensor in call.inputs),
    "numel": _product_above(slice(None)),
    "batch": _product_above(slice(1)),
    "channels": _product_above(slice(1, 2)),
    "planes": _product_above(slice(2)),
    "matrices": _product_above(slice(-2)),
    "rows": _product_above(slice(-1)),
    "groups": lambda call, above: call.named.get("groups", 1) > int(above),
    "head": lambda call, size: any(tensor.shape[-1:] == (int(size),) for tensor in call.inputs[:1]),
    "grouped": _of_attention(lambda query, key: query.shape[1] != key.shape[1]),
    "decoding": _of_attention(lambda query, key: query.shape[-2] == 1 < key.shape[-2]),
    "unequal": _of_attention(lambda query, key: 64 < query.shape[-2] != key.shape[-2]),
    "masked_row": _hides_a_row,
    "huge": _any_float(lambda t: t.isfinite() & (t.abs() > 3e4)),
    "ignored": _ignores_a_target,
    "training": lambda call: any(call.named.get(name) for name in ("training", "train", "dropout_p")),
    "inference": lambda call: torch.is_inference_mode_enabled(),
}
