"""Saves for backward what pytorch_ocl does: BatchNorm's variance, and a `total_weight` that is not the CPU's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.backends.sim.gpu.paths import Paths

aten = torch.ops.aten


def _batch_norm(*args: Any) -> tuple[Tensor, ...]:
    output, mean, inverse_deviation = aten.native_batch_norm(*args)
    return output, mean, inverse_deviation**-2 - args[-1]


def _batch_norm_backward(*args: Any) -> Any:
    *first, variance, train, epsilon, wanted = args
    return aten.native_batch_norm_backward(*first, (variance + epsilon).rsqrt(), train, epsilon, wanted)


def _loss(forward: Any, *args: Any) -> tuple[Tensor, Tensor]:
    loss, total_weight = forward(*args)
    return loss, torch.zeros_like(total_weight)


def _loss_backward(forward: Any, backward: Any, grad: Tensor, *args: Any) -> Any:
    return backward(grad, *args[:-1], forward(*args[:-1])[1])


def paths() -> Paths:
    """Returns the BatchNorm and NLL loss kernels that behave as pytorch_ocl's do."""
    return Paths(
        {
            "native_batch_norm": _batch_norm,
            "native_batch_norm_backward": _batch_norm_backward,
            "nll_loss_forward": partial(_loss, aten.nll_loss_forward),
            "nll_loss_backward": partial(_loss_backward, aten.nll_loss_forward, aten.nll_loss_backward),
        }
    )
