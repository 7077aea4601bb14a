"""Normalisations. Their statistics are computed afresh, since each backend saves them in a form of its own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.numerics.host_call import HostCall, Reference, Unchecked, gradients

Normalise = Callable[[HostCall, Tensor, Tensor | None, Tensor | None], Tensor]


def _standardised(call: HostCall, x: Tensor, dims: list[int], centred: bool = True) -> Tensor:
    is_half = call["precision"] in (torch.float16, torch.bfloat16)
    if x.requires_grad and centred and is_half and math.prod(x.shape[dim] for dim in dims) == 2:
        raise Unchecked("any two values normalise to 1 and -1, so in half precision their gradient is only rounding")
    mean = x.mean(dims, keepdim=True) if centred else x.new_zeros(())
    variance = (x - mean).square().mean(dims, keepdim=True)
    inverse_deviation = (variance + call.first("eps", "epsilon")).rsqrt()
    # These kernels keep their statistics in float32. Some backends keep the others' in the input's dtype.
    rounded = partial(call.rounded, in_accumulator=call.op._opname.startswith(("miopen", "cudnn", "_fused")))
    return (x - rounded(mean)) * rounded(inverse_deviation)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(values: Tensor | None, x: Tensor) -> Any:
    return None if values is None else values.reshape(-1, *[1] * (x.dim() - 2))


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _is_training(call: HostCall) -> bool:
    # The vendors' backward kernels have no such argument, and serve training only.
    default = not call.op._opname.endswith(("no_update", "no_training"))
    return bool(call.first("training", "train", "update", default=default))


def _batch_norm(call: HostCall, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if _is_training(call):
        normalised = _standardised(call, x, _all_but_channels(x))
    else:
        deviation = (call["running_var"] + call.first("eps", "epsilon")).sqrt()
        normalised = (x - _by_channel(call["running_mean"], x)) / _by_channel(deviation, x)
    return _affine(normalised, _by_channel(weight, x), _by_channel(bias, x))


def _group_norm(call: HostCall, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    grouped = x.reshape(call["N"], call["group"], call["C"] // call["group"], call["HxW"])
    normalised = _standardised(call, grouped, [2, 3]).flatten(1, 2)
    return _affine(normalised, _by_channel(weight, normalised), _by_channel(bias, normalised)).reshape(x.shape)


def _layer_norm(call: HostCall, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _affine(_standardised(call, x, list(range(-len(call["normalized_shape"]), 0))), weight, bias)


def _rms_norm(call: HostCall, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if call["eps"] is None:
        call.remembered["eps"] = torch.finfo(torch.promote_types(call["precision"], torch.float32)).eps
    dims = list(range(-len(call["normalized_shape"]), 0))
    return _affine(_standardised(call, x, dims, centred=False), weight, bias)


def _forward(normalise: Normalise, call: HostCall) -> list[Tensor]:
    return [normalise(call, call["input"], call["weight"], call.first("bias"))]


def _batch_norm_forward(call: HostCall) -> list[Tensor]:
    x, results = call["input"], _forward(_batch_norm, call)
    if _is_training(call) and x.numel():
        momentum, dims = call.first("momentum", "exponential_average_factor"), _all_but_channels(x)
        for name, statistic in (("running_mean", torch.mean), ("running_var", torch.var)):
            if (running := call.first(name)) is not None:
                running.lerp_(call.rounded(statistic(x, dims)), momentum)
    return results


def _backward(normalise: Normalise, call: HostCall) -> list[Tensor | None]:
    x, weight, shape = call["input"], call["weight"], call.first("normalized_shape")
    if weight is None or not weight.numel():
        weight = x.new_ones(x.shape[1:2] if shape is None else shape)
    upstream = call.first("grad_out", "grad_output")
    return gradients(lambda *sources: [normalise(call, *sources)], [x, weight, torch.zeros_like(weight)], [upstream])


REFERENCES: dict[str, Reference] = {
    **dict.fromkeys(
        (
            "native_batch_norm",
            "miopen_batch_norm",
            "cudnn_batch_norm",
            "_native_batch_norm_legit",
            "_native_batch_norm_legit_no_training",
            "_batch_norm_with_update",
            "_batch_norm_no_update",
        ),
        _batch_norm_forward,
    ),
    **{
        f"{library}batch_norm_backward": partial(_backward, _batch_norm)
        for library in ("native_", "miopen_", "cudnn_", "")
    },
    "native_layer_norm": partial(_forward, _layer_norm),
    "native_layer_norm_backward": partial(_backward, _layer_norm),
    "native_group_norm": partial(_forward, _group_norm),
    "native_group_norm_backward": partial(_backward, _group_norm),
    "_fused_rms_norm": partial(_forward, _rms_norm),
    "_fused_rms_norm_backward": partial(_backward, _rms_norm),
}
