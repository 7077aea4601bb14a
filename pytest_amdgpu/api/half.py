"""The model in half precision, from what the user gave as `half`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pytest_amdgpu.checks.dry_run import dry_run
from pytest_amdgpu.checks.model_copy import CPU, HALVES, Subject, load

HalfSource = nn.Module | Callable[[], nn.Module] | Callable[[nn.Module], nn.Module]


def in_half(model: nn.Module, batch: Any, device: torch.device, half: HalfSource | None) -> Subject:
    """Makes the half-precision copy of the model that `assert_fp16_safe` runs on the device."""
    __tracebackhide__ = True
    dry_run(model, batch, device)
    if half is None:
        return Subject(model, batch, device, torch.float16)
    source: Any = half
    if callable(half) and not isinstance(half, nn.Module) and _needs_an_argument(half):
        source = source(Subject(model, batch, CPU).model)
    halved = load(source, "half")
    subject = Subject(halved, batch, device)
    subject.input_dtype = next((dtype for dtype in HALVES if dtype in subject.dtypes), None)
    if subject.input_dtype is None:
        raise TypeError("half gave a model with no float16 or bfloat16 weights, so there is nothing to check.")
    dry_run(halved, batch, device, subject.input_dtype)
    return subject


def _needs_an_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False
