"""When a planted fault strikes."""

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
    "inference": lambda call: torch.is_inference_mode_enabled(),
}
