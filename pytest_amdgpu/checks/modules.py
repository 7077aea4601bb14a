"""Knows which of a model's modules is running, in forward and in backward."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from pytest_amdgpu.base import torch_private

RANGE_PREFIX = "module::"
ROOT = "(model)"


def _hookable(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """A scripted module refuses hooks, but runs those that `nn.Module`'s own methods add when Python calls it."""
    return [(name or ROOT, module) for name, module in model.named_modules()]


def scripted_wholes(model: nn.Module) -> list[str]:
    """The outermost scripted or traced modules that have submodules, whose calls no hook sees."""
    named = [(name, module) for name, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule)]
    inner = {id(child) for _, module in named for child in module.children()}
    return [name or ROOT for name, module in named if id(module) not in inner and any(True for _ in module.children())]


@contextmanager
def after_each_module(model: nn.Module, note: Callable[[str, int, object], None]) -> Iterator[None]:
    """Gives `note` the module's name, the number of its call from 1, and its output."""
    calls: Counter[str] = Counter()

    def hook(name: str, module: nn.Module, inputs: object, output: object) -> None:
        calls[name] += 1
        note(name, calls[name], output)

    with ExitStack() as hooks:
        for name, module in _hookable(model):
            hooks.enter_context(nn.Module.register_forward_hook(module, partial(hook, name)))
        yield


class ModuleTracker:
    """Follows a model as it runs, so that an op can be put down to the module that called it."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._stack: list[tuple[str, torch.profiler.record_function | None]] = []
        # Autograd numbers its nodes in order, so the number at each change of module tells whose a node is.
        self._numbers: list[int] = [-1]
        self._owners: list[str] = [""]
        self._older = 1

    @contextmanager
    def attached(self, ranges: bool = False) -> Iterator[None]:
        """With `ranges`, each module's forward also shows in the profiler."""
        with ExitStack() as hooks:
            for name, module in _hookable(self._model) if self._model is not None else ():
                hooks.enter_context(nn.Module.register_forward_pre_hook(module, partial(self.enter, name, ranges)))
                hooks.enter_context(nn.Module.register_forward_hook(module, self.leave, always_call=True))
            yield

    def forget_older_nodes(self) -> None:
        """Keeps the owners of the nodes that were made since the last call, so that a long run does not grow."""
        del self._numbers[1 : self._older], self._owners[1 : self._older]
        self._older = len(self._numbers)

    @property
    def current(self) -> str:
        node = torch_private.current_autograd_node()
        return self.owner_of_node(node._sequence_nr()) if node else self._innermost

    def owner_of_node(self, number: int) -> str:
        return self._owners[bisect.bisect_right(self._numbers, number) - 1]

    @property
    def _innermost(self) -> str:
        return self._stack[-1][0] if self._stack else ""

    def enter(self, name: str, ranges: bool = False, *_: object) -> None:
        self._stack.append((name, torch.profiler.record_function(RANGE_PREFIX + name).__enter__() if ranges else None))
        self._note_change()

    def leave(self, *_: object) -> None:
        if self._stack and (profiled := self._stack.pop()[1]):
            profiled.__exit__(None, None, None)
        self._note_change()

    def _note_change(self) -> None:
        self._numbers.append(torch_private.next_node_number())
        self._owners.append(self._innermost)
