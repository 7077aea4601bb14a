"""A GPU's normalisations and softmax, which keep their statistics in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.backends.sim.gpu.paths import HALVES, Paths, wide

aten = torch.ops.aten


def _forward(op: Callable[..., Any], x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    output, *statistics = op(wide(x), *map(wide, args))
    return output.to(x.dtype), *statistics


def _backward(op: Callable[..., Any], weight_at: int, *args: Any) -> tuple[Tensor | None, ...]:
    x, weight = args[1], args[weight_at]
    dtypes = x.dtype, *[x.dtype if weight is None else weight.dtype] * 2
    grads = op(*map(wide, args))
    return tuple(None if grad is None else grad.to(dtype) for grad, dtype in zip(grads, dtypes, strict=True))


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *args: Any) -> tuple[Tensor, ...]:
    running = wide(mean), wide(variance)
    results = _forward(aten.native_batch_norm, x, weight, bias, *running, *args)
    for given, updated in zip((mean, variance), running, strict=True):
        if given is not updated:
            given.copy_(updated)
    return results


def _cudnn_batch_norm(*args: Any) -> tuple[Tensor, ...]:
    return *_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


def _library_batch_norm_backward(x: Tensor, grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    *weight_and_statistics, epsilon = args[:6]
    return _backward(aten.native_batch_norm_backward, 2, grad, x, *weight_and_statistics, True, epsilon, [True] * 3)


def _route_batch_norm(library: str, x: Tensor, *args: Any) -> Any:
    weight, bias, mean, variance, training, momentum, epsilon, enabled = args
    if not enabled or not 3 <= x.dim() <= 5 or not x.numel() or x.dtype not in (torch.float32, *HALVES):
        return None
    needed = (weight, bias) if training and mean is None and variance is None else (weight, bias, mean, variance)
    if any(each is None or each.dtype != torch.float32 or each.shape != x.shape[1:2] for each in needed):
        return None
    return getattr(aten, f"{library}_batch_norm")(x, weight, bias, mean, variance, training, momentum, epsilon)[0]


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, epsilon: float | None) -> tuple[Tensor, Tensor]:
    values = wide(x)
    epsilon = torch.finfo(values.dtype).eps if epsilon is None else epsilon
    inverse = (values.square().mean(list(range(-len(shape), 0)), keepdim=True) + epsilon).rsqrt()
    return (values * inverse if weight is None else values * inverse * weight).to(x.dtype), inverse


def _rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], inverse: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    normalised, weighted = x * inverse, wide(grad) if weight is None else wide(grad) * weight
    along = (weighted * normalised).mean(list(range(-len(shape), 0)), keepdim=True)
    grad_x = ((weighted - normalised * along) * inverse).to(x.dtype) if wanted[0] else None
    if weight is None or not wanted[1]:
        return grad_x, None
    return grad_x, (grad * normalised).sum_to_size(weight.shape).to(weight.dtype)


def _softmax(op: Callable[..., Any], x: Tensor, dim: int, half_to_float: bool) -> Any:
    return op(wide(x) if half_to_float else x, dim, False)


def _softmax_backward(op: Callable[..., Any], grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Any:
    return op(grad, output, dim, grad.dtype).to(dtype)


def _route_softmax(op: Callable[..., Any], x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    return op(x, dim, True) if (x.dtype, dtype) == (torch.float16, torch.float32) else None


def paths(library: str) -> Paths:
    """Returns the normalisation and softmax kernels and routes of a GPU with this library."""
    kernels: dict[str, Callable[..., Any]] = {
        f"{library}_batch_norm": _cudnn_batch_norm if library == "cudnn" else _batch_norm,
        f"{library}_batch_norm_backward": _library_batch_norm_backward,
        "native_batch_norm": _batch_norm,
        "native_batch_norm_backward": partial(_backward, aten.native_batch_norm_backward, 2),
        "native_layer_norm": partial(_forward, aten.native_layer_norm),
        "native_layer_norm_backward": partial(_backward, aten.native_layer_norm_backward, 5),
        "native_group_norm": partial(_forward, aten.native_group_norm),
        "native_group_norm_backward": partial(_backward, aten.native_group_norm_backward, 4),
        "_fused_rms_norm": _rms_norm,
        "_fused_rms_norm_backward": _rms_norm_backward,
    }
    routes: dict[str, Callable[..., Any]] = {"batch_norm": partial(_route_batch_norm, library)}
    for name in ("softmax", "log_softmax"):
        kernels[f"_{name}"] = partial(_softmax, getattr(aten, f"_{name}"))
        kernels[f"_{name}_backward_data"] = partial(_softmax_backward, getattr(aten, f"_{name}_backward_data"))
        routes[f"{name}.int"] = partial(_route_softmax, getattr(aten, f"_{name}"))
    return Paths(kernels, routes, {"rms_norm": torch.float32})
