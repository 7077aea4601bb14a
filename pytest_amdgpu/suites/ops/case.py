"""A case: one call of an op, described apart from any device."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch

from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.trees import map_leaves

View = tuple[str, tuple[Any, ...]]
"""A tensor method that returns a view, and its arguments."""


class DeviceArgument:
    """Stands where the call takes a device."""

    def __repr__(self) -> str:
        return "device"


DEVICE = DeviceArgument()


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor argument. Its base is copied to the device and its views are taken there, as a copy may compact them."""

    base: torch.Tensor
    views: tuple[View, ...] = ()
    requires_grad: bool = False
    on_host: bool = False
    recipe: str = ""
    """An expression for `base`, which keeps large data out of scripts."""

    def view_of(self, base: torch.Tensor) -> torch.Tensor:
        for method, arguments in self.views:
            base = getattr(base, method)(*arguments)
        return base

    @cached_property
    def value(self) -> torch.Tensor:
        return self.view_of(self.base)

    def holding(self, value: torch.Tensor, recipe: str = "") -> "Operand":
        requires_grad = self.requires_grad and value.is_floating_point()
        return Operand(value.contiguous(), (), requires_grad, self.on_host, recipe)

    def __repr__(self) -> str:
        strides = f" strides {self.value.stride()} offset {self.value.storage_offset()}" if self.views else ""
        place = " on the CPU" if self.on_host else ""
        return f"{short_name(self.base.dtype)}{list(self.value.shape)}{strides}{place}"


@dataclass(frozen=True, eq=False)
class Case:
    """The arguments of one call of an op, with its form, its autograd mode and whether backward is tested."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    backward: bool = False
    form: Literal["call", "inplace", "write_through"] = "call"
    mode: Literal["", "no_grad", "inference_mode"] = ""
    upstream: Literal["", "transposed", "expanded"] = ""
    """The layout of the upstream gradient."""
    resize: "Resize | None" = None

    @cached_property
    def operands(self) -> list[Operand]:
        found: list[Any] = []
        map_leaves(found.append, (self.args, self.kwargs))  # `leaves` would ask torch's pytree about each operand
        return list(dict.fromkeys([leaf for leaf in found if isinstance(leaf, Operand)]))

    @cached_property
    def size(self) -> int:
        return sum(operand.value.numel() for operand in self.operands)

    def map(self, change: Callable[[Any], Any]) -> "Case":
        return replace(self, args=map_leaves(change, self.args), kwargs=map_leaves(change, self.kwargs))

    def swap(self, replacements: dict[Operand, Any]) -> "Case":
        return self.map(lambda leaf: replacements.get(leaf, leaf) if isinstance(leaf, Operand) else leaf)

    def describe(self, name: str) -> str:
        arguments = [*map(repr, self.args), *(f"{key}={value!r}" for key, value in self.kwargs.items())]
        return f"{name}({', '.join(arguments)})"[:400]


@dataclass(frozen=True)
class Resize:
    """How to make the same case at another length, in search of the smallest that fails."""

    length: int
    build: Callable[[int], Case]


def from_tensors(args: tuple[Any, ...], kwargs: dict[str, Any], backward: bool, keep_storage: bool = False) -> Case:
    """Makes a case of real arguments, whose tensors become operands that can be placed on any device."""
    operands: dict[int, Operand] = {}

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if id(leaf) not in operands:
                operands[id(leaf)] = _operand(leaf, keep_storage)
            return operands[id(leaf)]
        return DEVICE if isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf == "cpu") else leaf

    return Case(map_leaves(convert, args), map_leaves(convert, kwargs), backward)


def _operand(tensor: torch.Tensor, keep_storage: bool) -> Operand:
    data = tensor.detach().cpu()
    if data.layout != torch.strided:
        return Operand(data, requires_grad=tensor.requires_grad)
    fills_its_storage = data.untyped_storage().nbytes() == data.nbytes
    if keep_storage and not fills_its_storage:
        storage = torch.empty(0, dtype=data.dtype).set_(data.untyped_storage()).clone()
        view = ("as_strided", (tuple(data.shape), data.stride(), data.storage_offset()))
        return Operand(storage, (view,), tensor.requires_grad)
    if fills_its_storage and data.is_contiguous() and min(data.shape, default=0) > 1:  # a shorter axis has any stride
        return Operand(data.resolve_conj().resolve_neg(), (), tensor.requires_grad)
    return Operand(data.resolve_conj().clone(memory_format=torch.contiguous_format), (), tensor.requires_grad)
