"""Notices a program's passes (its models' calls, backward passes and optimizers' steps), and counts its steps."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.checks.parity.reference_thread import is_reference_thread
from pytest_amdgpu.program.messages import CALL, UNITS

Work = Callable[[], Any]


class Listener(Protocol):
    """The first three run the work that they are given, and return its result."""

    def model(self, model: nn.Module, inputs: object, on_device: bool, work: Work) -> Any: ...
    def layer(self, module: nn.Module, work: Work) -> Any: ...
    def backward(self, roots: object, on_device: bool, work: Work) -> Any: ...
    def optimizer_made(self) -> None: ...
    def before_update(self) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...
    def after_scaler_update(self) -> None: ...


class _Thread(threading.local):
    is_in_a_model = False


def listen(listener: Callable[[], Listener], cpu_is_device: bool) -> None:
    """Tells the listener of each model call, backward pass and optimizer step, for the rest of the process.

    No module gets a hook, which would keep it from its fused kernel.
    """
    thread = _Thread()
    call_module, run_backward, make_optimizer = nn.Module.__call__, torch.autograd.backward, Optimizer.__init__
    update_scale = torch.amp.GradScaler.update

    def is_on_device(*values: object) -> bool:
        return cpu_is_device or any(isinstance(x, torch.Tensor) and not (x.is_cpu or x.is_meta) for x in leaves(values))

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call_module(module, *args, **kwargs)
        work = partial(call_module, module, *args, **kwargs)
        # Checkpointing calls layers in backward. Losses, metrics and transforms are modules too, but have no weights.
        if thread.is_in_a_model or torch_private.current_autograd_node():
            return listener().layer(module, work)
        if (weight := _a_weight(module)) is None and not isinstance(module, torch.jit.ScriptModule):  # it may be frozen
            return listener().layer(module, work)
        thread.is_in_a_model = True
        try:
            return listener().model(module, (args, kwargs), is_on_device(weight, args, kwargs), work)
        finally:
            thread.is_in_a_model = False

    @wraps(run_backward)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        is_nested = torch.compiler.is_compiling() or thread.is_in_a_model or torch_private.current_autograd_node()
        if is_nested or is_reference_thread():
            return run_backward(tensors, *args, **kwargs)
        return listener().backward(tensors, is_on_device(tensors), partial(run_backward, tensors, *args, **kwargs))

    @wraps(make_optimizer)
    def construct(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        listener().optimizer_made()
        make_optimizer(optimizer, *args, **kwargs)

    @wraps(update_scale)
    def update(scaler: torch.amp.GradScaler, /, *args: Any, **kwargs: Any) -> None:
        if scaler.is_enabled():
            listener().after_scaler_update()
        update_scale(scaler, *args, **kwargs)

    for owner, name, function in (
        (nn.Module, "__call__", call),
        (torch.autograd, "backward", backward),
        (Optimizer, "__init__", construct),
        (torch.amp.GradScaler, "update", update),
    ):
        setattr(owner, name, function)

    def before_step(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            listener().before_update()

    def after_step(optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            listener().after_update(optimizer)

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)


def _a_weight(module: nn.Module) -> torch.Tensor | None:
    # Not `module.parameters()`: some classes give that name another meaning.
    return next(nn.Module.parameters(module), None)


class StepCount:
    """A step is an optimizer's step. Without an optimizer it is a backward pass, and without that a model's call."""

    def __init__(self) -> None:
        self.unit = CALL
        self.steps = 0
        self._leader = 0
        self._overtaking: Counter[int] = Counter()

    def count_in(self, unit: str) -> bool:
        """Training outranks inference. Returns whether the count starts again."""
        if is_higher := UNITS.index(unit) > UNITS.index(self.unit):
            self.unit, self.steps, self._leader = unit, 0, 0
        return is_higher

    def leads(self, owner: object) -> bool:
        """Of several optimizers or models, the one that is used most often gives the steps.

        A GAN has two optimizers. When a program calls `model.forward` itself, each layer looks like a model.
        """
        self._overtaking[id(owner)] += 1
        if self._leader in (0, id(owner)) or self._overtaking[id(owner)] > 1:
            self._leader = id(owner)
            self._overtaking.clear()
        return self._leader == id(owner)
