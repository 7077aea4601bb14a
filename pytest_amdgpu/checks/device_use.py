"""Notices whether some code touches a device at all. Most backends count nothing that would tell."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.trees import leaves

_MOST_EVENTS = 50


class _FirstUse(TorchFunctionMode):
    """It leaves once it has seen the device, since any mode turns torch's fused layers off and slows every call."""

    def __init__(self, device_type: str, on_use: Callable[[], None], leave: Callable[[], None]) -> None:
        super().__init__()
        self._device_type, self._on_use, self._leave = device_type, on_use, leave
        self._events: int | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and self._events is None and self._touches((args, kwargs, result)):
            self._on_use()
            self._events = 0
            if sys.getprofile() is None:  # torch puts a mode back after its call, so it can leave only later
                sys.setprofile(self._leave_if_possible)
        return result

    def _touches(self, values: Any) -> bool:
        return any(isinstance(x, torch.Tensor) and x.device.type == self._device_type for x in leaves(values))

    def _leave_if_possible(self, *event: object) -> None:
        self._events = (self._events or 0) + 1
        is_innermost = torch_private.innermost_function_mode() is self
        if is_innermost or self._events > _MOST_EVENTS:
            sys.setprofile(None)
        if is_innermost:
            self._leave()


@contextmanager
def noticing_use(device_type: str, on_use: Callable[[], None], trusts_children: bool = True) -> Iterator[None]:
    """What a program that the code starts has done can't be seen. With `trusts_children`, it counts as use."""
    children = os.times().children_user
    with ExitStack() as mode:
        mode.enter_context(_FirstUse(device_type, on_use, mode.close))
        yield
    if trusts_children and os.times().children_user != children:
        on_use()
