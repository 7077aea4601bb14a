"""One op's call, copied to the CPU, as a reference sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.numerics.custom_kernels import NO_CPU_KERNEL, has_cpu_kernel

_LONG = 4
"""A schema gives a default dtype as a number. This is the only one in use, by `randint` and its kin."""


class Unchecked(Exception):
    """The call can't be judged, for the reason given."""


class Violation(Exception):
    """A result lacks a property that it must have. The text follows the op's name in a sentence."""


def _exact(tensor: Tensor, in_accumulator: bool = False) -> Tensor:
    return tensor


@cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


@dataclass
class HostCall:
    """An op with its arguments by name, from which a reference computes the expected results."""

    op: OpOverload
    arguments: dict[str, Any]
    """Those that were given. The dispatcher leaves out trailing defaults."""
    remembered: dict[str, Any] = field(default_factory=dict)
    """What is not among the arguments: for a backward op, inputs of its forward; for attention, its dropout mask."""
    rounded: Callable[..., Tensor] = _exact
    """A reference applies it wherever a healthy kernel may round a value and its gradient: to the inputs' dtype, or
    with `in_accumulator` to float32."""
    undefined: dict[int, Tensor] = field(default_factory=dict)
    """A reference marks here, by result, the elements that may have any finite value."""
    gap: str = ""
    """A reference says here why it covers only a part of the results."""

    def __getitem__(self, name: str) -> Any:
        for known in (self.remembered, self.arguments):
            if name in known:
                return known[name]
        default = _defaults(self.op)[name]
        return torch.int64 if (name, default) == ("dtype", _LONG) else default

    def first(self, *names: str, default: Any = None) -> Any:
        """An argument that kindred ops name differently, or lack."""
        known = _defaults(self.op)
        return next((self[name] for name in names if name in known or name in self.remembered), default)

    def run(self, **changes: Any) -> Any:
        """Runs the CPU's own kernel. Raises Unchecked if there is none."""
        if not has_cpu_kernel(self.op):
            raise Unchecked(NO_CPU_KERNEL)
        arguments = self.arguments | changes
        positional = [a.name for a in self.op._schema.arguments if not a.kwarg_only and a.name in arguments]
        return self.op(*[arguments.pop(name) for name in positional], **arguments)


Reference = Callable[[HostCall], Sequence[Any]]
"""Gives an op's results in order, leaving out those that are a backend's own, and writes what the op writes."""


def gradients(
    function: Callable[..., Sequence[Tensor]], sources: Sequence[Tensor | None], upstream: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Autograd through plain maths, for each source that is given."""
    leaves = [None if source is None else source.detach().requires_grad_() for source in sources]
    pairs = zip(function(*leaves), upstream, strict=False)
    total = sum((result * grad.reshape(result.shape)).sum() for result, grad in pairs if grad is not None)
    if isinstance(total, Tensor):
        total.backward()
    return [None if leaf is None else torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
