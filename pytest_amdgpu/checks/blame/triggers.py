"""For each known fault of PyTorch's, the arguments that set it off."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.results.known_issues import KnownFault

Arguments = Mapping[str, Any]
"""A call's arguments by name. The tensor that the op works on is always `input`."""

HALF_OVERFLOW = 65_520
_STEEP_SHRINKING = 32


def is_triggered(fault: KnownFault, arguments: Arguments) -> bool:
    return _TRIGGERS[fault.id](arguments)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _any_strided(*values: Any) -> bool:
    return any(isinstance(x, Tensor) and not x.is_contiguous() for value in values for x in as_list(value))


def _pads_channels_last(arguments: Arguments) -> bool:
    x = arguments["input"]
    channels_are_innermost = (
        x.dim() > 2 and 0 < x.stride(1) <= x.stride(-1) <= x.stride(2) and x.stride(1) < x.stride(2)
    )
    return channels_are_innermost and any(as_list(arguments.get("padding")))


def _wants_bias_gradient_only(arguments: Arguments) -> bool:
    wanted = arguments["output_mask"][2] if "output_mask" in arguments else _needs_gradient(arguments.get("bias"))
    return arguments.get("weight") is None and bool(wanted)


def _updates_strided_statistics(arguments: Arguments) -> bool:
    return bool(arguments.get("training")) and _any_strided(arguments.get("running_mean"), arguments.get("running_var"))


def _shrinks_steeply(arguments: Arguments) -> bool:
    if sizes := arguments.get("output_size") or arguments.get("size"):
        sides = zip(arguments["input"].shape[-2:], as_list(sizes) * 2, strict=False)
        return any(before >= _STEEP_SHRINKING * after for before, after in sides)
    scales = arguments.get("scale_factors") or arguments.get("scale_factor") or 1
    return bool(min(as_list(scales)) <= 1 / _STEEP_SHRINKING)


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _only_the_mask_needs_a_gradient(arguments: Arguments) -> bool:
    others = (arguments.get(name) for name in ("input", "key", "value"))
    return _needs_gradient(arguments.get("attn_mask")) and not any(map(_needs_gradient, others))


def _counts_beyond_half(arguments: Arguments) -> bool:
    if "other" not in arguments:
        return bool(arguments["input"].numel() >= HALF_OVERFLOW)
    count = arguments["other"]  # the division into which the mean decomposes
    is_count = isinstance(count, Tensor) and count.dtype == torch.int64
    return is_count and bool((count.cpu() >= HALF_OVERFLOW).any())


def _is_column_major(x: Tensor) -> bool:
    return x.mT.is_contiguous() and not x.is_contiguous()


_TRIGGERS: dict[str, Callable[[Arguments], bool]] = {
    "out-strides-ignored": lambda a: _any_strided(a.get("out")),
    "avg-pool-out-strides": lambda a: _any_strided(a.get("out")),
    "avg-pool-channels-last-padding": _pads_channels_last,
    "batch-norm-bias-without-weight": _wants_bias_gradient_only,
    "batch-norm-strided-statistics": _updates_strided_statistics,
    "batch-norm-with-update-contiguous": lambda a: _any_strided(*a.values()),
    "rnn-noncontiguous-weight": lambda a: _any_strided(*(value for value in a.values() if isinstance(value, list))),
    "channel-shuffle-view": lambda a: _any_strided(a["input"], a.get("grad_output")),
    "aminmax-keepdim": lambda a: a.get("dim") is None and bool(a.get("keepdim")) and a["input"].dim() > 0,
    "antialias-empty-batch": lambda a: a.get("antialias", True) and a["input"].numel() == 0,
    "antialias-shared-memory": lambda a: a.get("antialias", True) and _shrinks_steeply(a),
    "attention-mask-only-gradient": _only_the_mask_needs_a_gradient,
    "float32-one-sixth": lambda a: a["input"].dtype == torch.float64,
    "half-mean-count-overflow": _counts_beyond_half,
    "grid-sample-half-coordinates": lambda a: a["input"].dim() == 4 and a["input"].dtype == torch.float16,
    "zeta-underflow-nan": lambda a: bool((torch.special.zeta(*_on_host(a["input"], a["other"])).abs() < 1e-38).any()),
    "eig-overwrites-input": lambda a: _is_column_major(a["input"]),
}


def _on_host(*values: Any) -> list[Tensor]:
    return [torch.as_tensor(value).detach().cpu().double() for value in values]
