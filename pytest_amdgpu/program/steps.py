"""Notices a program's steps: its models' calls, its backward passes and its optimizers' steps."""

import threading
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.trees import leaves


class Listener(Protocol):
    is_naming_modules: bool

    def inside(self, module: nn.Module) -> AbstractContextManager[None]: ...
    def before_call(self, model: nn.Module) -> None: ...
    def after_call(self, inputs: object, output: object) -> None: ...
    def backward(self) -> AbstractContextManager[None]: ...
    def optimizer_made(self) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...


class _Thread(threading.local):
    is_in_a_model = False


def listen(listener: Listener, device_type: str) -> None:
    """For the rest of the process. No module gets a hook, which would keep it from its fused kernel."""
    thread = _Thread()
    call_module, run_backward, make_optimizer = nn.Module.__call__, torch.autograd.backward, Optimizer.__init__

    def named(module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not listener.is_naming_modules:
            return call_module(module, *args, **kwargs)
        with listener.inside(module):
            return call_module(module, *args, **kwargs)

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (thread.is_in_a_model and not listener.is_naming_modules):
            return call_module(module, *args, **kwargs)
        if thread.is_in_a_model or not _is_a_model_at_work(module, (args, kwargs), device_type):
            return named(module, args, kwargs)
        listener.before_call(module)
        thread.is_in_a_model = True
        try:
            output = named(module, args, kwargs)
        finally:
            thread.is_in_a_model = False
        listener.after_call((args, kwargs), output)
        return output

    @wraps(run_backward)
    def backward(*args: Any, **kwargs: Any) -> None:
        if thread.is_in_a_model or torch_private.current_autograd_node():
            return run_backward(*args, **kwargs)
        with listener.backward():
            return run_backward(*args, **kwargs)

    def construct(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        listener.optimizer_made()
        make_optimizer(optimizer, *args, **kwargs)

    for owner, name, function in (
        (nn.Module, "__call__", call),
        (torch.autograd, "backward", backward),
        (Optimizer, "__init__", construct),
    ):
        setattr(owner, name, function)
    register_optimizer_step_pre_hook(lambda optimizer, *_: listener.before_update(optimizer))
    register_optimizer_step_post_hook(lambda optimizer, *_: listener.after_update(optimizer))


def _is_a_model_at_work(module: nn.Module, inputs: object, device_type: str) -> bool:
    """Losses, metrics and transforms are modules too, but have no weights. Checkpointing calls layers in backward."""
    weight = next(module.parameters(), None)
    if weight is None or torch_private.current_autograd_node():
        return False
    return any(isinstance(x, torch.Tensor) and x.device.type == device_type for x in leaves((weight, inputs)))
