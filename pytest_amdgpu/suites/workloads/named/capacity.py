"""Refuses a model that the checks' copies would not fit beside, before any weights are fetched."""

from collections.abc import Callable

import psutil
import torch
from torch import nn

from pytest_amdgpu.base.errors import SetupError

_BYTES_FOR_A_WEIGHT = 4 * 8
"""In float32: the model, its twins, their gradients and an optimizer's state."""


def require_memory(make: Callable[[], nn.Module]) -> None:
    """Counts a model's weights on the meta device, and raises SetupError if the host has too little memory."""
    with torch.device("meta"):
        weights = sum(parameter.numel() for parameter in make().parameters())
    if (needed := weights * _BYTES_FOR_A_WEIGHT) > (total := psutil.virtual_memory().total):
        raise SetupError(
            f"with {weights / 1e9:.1f} billion weights, the checks take {needed / 2**30:.0f} GiB of host memory, "
            f"and there are {total / 2**30:.0f}. Try it with few layers and random weights: --layers 2, or 1."
        )
