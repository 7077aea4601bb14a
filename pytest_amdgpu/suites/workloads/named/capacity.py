"""Refuses a model that the checks' copies would not fit beside, before any weights are fetched."""

from collections.abc import Callable

import psutil
import torch
from torch import nn

from pytest_amdgpu.base.errors import SetupError

_BYTES_TO_CHECK = 4 * 5
"""For a float32 weight: the model, a working copy, its twin on the CPU, the device's gradients, and room to work."""
_BYTES_TO_TIME = 4 * 8
"""Training on the CPU adds an optimizer's state and its intermediates."""


def require_memory(make: Callable[[], nn.Module], is_timed: bool) -> None:
    """Counts a model's weights on the meta device, and raises SetupError if the host has too little memory."""
    with torch.device("meta"):
        weights = sum(parameter.numel() for parameter in make().parameters())
    needed, total = weights * (_BYTES_TO_TIME if is_timed else _BYTES_TO_CHECK), psutil.virtual_memory().total
    if needed <= total:
        return
    fix = "Try it with few layers and random weights: --layers 2, or 1."
    if weights * _BYTES_TO_CHECK <= total:
        fix = f"All but its speed can be checked: --amd-suite=fp16,fallback,memory. {fix}"
    raise SetupError(
        f"with {weights / 1e9:.1f} billion weights, the checks take {needed / 2**30:.0f} GiB of host memory, "
        f"and there are {total / 2**30:.0f}. {fix}"
    )
