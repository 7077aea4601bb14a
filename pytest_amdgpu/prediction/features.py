"""The features of one call of an overload, in which rules are written. They are words, for people to read."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import leaves

_RANKS = (2, 3, 4, 5, 8)


def features(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> frozenset[str]:
    """Describes a call in the phrases that a profile's rules are matched against."""
    found: set[str] = set()
    inputs: list[torch.Tensor] = []
    values: dict[str, Any] = {}
    for position, argument in enumerate(op._schema.arguments):
        default = argument.default_value if argument.has_default_value() else None
        value = args[position] if position < len(args) else kwargs.get(argument.name, default)
        if argument.name not in ("device", "layout", "pin_memory", "generator"):
            found.update(_of_argument(argument.name, value))
        if not argument.is_out:
            inputs += [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
        values[argument.name] = value
    found.update(_relations(values))
    for tensor in inputs:
        found.update(_of_tensor("an input", tensor))
    if len({tensor.dtype for tensor in inputs}) > 1:
        found.add("the inputs' dtypes differ")
    if len({tensor.shape for tensor in inputs}) > 1:
        found.add("the inputs' shapes differ")
    return frozenset(found)


def _relations(values: dict[str, Any]) -> Iterator[str]:
    tensor, index, dim, size = (values.get(name) for name in ("self", "index", "dim", "size"))
    if not isinstance(tensor, torch.Tensor):
        return
    if isinstance(index, torch.Tensor) and isinstance(dim, int) and index.dim() == tensor.dim() > 0:
        differing = {axis for axis in range(index.dim()) if index.shape[axis] != tensor.shape[axis]}
        if differing - {dim}:
            yield "index and self differ in a dimension other than dim, taken as it is"
    if isinstance(size, list | tuple) and math.prod(size) > tensor.numel():
        yield "size has more elements than self"
    if values.get("ceil_mode") and _has_partial_window(tensor, values):
        yield "ceil_mode adds a window"


def _has_partial_window(tensor: torch.Tensor, values: dict[str, Any]) -> bool:
    """Along a pooling's last two axes."""
    given = (
        values["kernel_size"],
        values["stride"] or values["kernel_size"],
        values["padding"],
        values.get("dilation", 1),
    )
    pairs = [([part] * 2 if isinstance(part, int) else [*part] * 2)[-2:] for part in given]
    for length, kernel, stride, padding, dilation in zip(tensor.shape[-2:], *pairs, strict=False):
        steps, rest = divmod(length + 2 * padding - dilation * (kernel - 1) - 1, stride or 1)
        if rest and (steps + 1) * stride < length + padding:  # a window can't start in the padding
            return True
    return False


def _of_argument(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, torch.Tensor):
        yield f"{name} is given"
        yield from _of_tensor(name, value)
    elif isinstance(value, list | tuple):
        yield f"{name} is given"
        yield f"{name} has {min(len(value), 9)} items"
        if all(isinstance(item, int) for item in value) and len(set(value)) > 1:
            yield f"the items of {name} differ"
        yield from (f"{name}[{place}] is {item}" for place, item in enumerate(value) if isinstance(item, bool))
        for item in value:
            yield from _of_tensor(f"one of {name}", item) if isinstance(item, torch.Tensor) else _of_item(name, item)
    elif value is None or isinstance(value, bool | str | torch.dtype | torch.memory_format):
        yield f"{name} is {value}".replace("torch.", "")
        if value is not None:
            yield f"{name} is given"
    elif isinstance(value, int | float):
        yield f"{name} is given"
        yield f"{name} is {'an int' if isinstance(value, int) else 'a float'}"
        yield f"{name} is {value:g}" if value in (0, 1, 2) else f"{name} is {'negative' if value < 0 else 'positive'}"
        yield from [f"{name} is not {usual}" for usual in (0, 1, 2) if value != usual]
        if not abs(value) <= 65504:
            yield f"{name} is beyond float16"


def _of_item(name: str, item: Any) -> Iterator[str]:
    if item is None:
        yield f"one of {name} is None"
    elif isinstance(item, int):
        yield f"one of {name} is {'negative' if item < 0 else item if item < 2 else 'above 1'}"
        if item > 0:
            yield f"one of {name} is positive"


def _of_tensor(name: str, tensor: torch.Tensor) -> Iterator[str]:
    yield f"{name} is {short_name(tensor.dtype)}"
    yield f"{name} is {'floating' if tensor.is_floating_point() else 'not floating'}"
    yield f"{name} has rank {tensor.dim()}"
    yield from (f"{name} has rank above {rank}" for rank in _RANKS if tensor.dim() > rank)
    yield f"{name} is {'not empty' if tensor.numel() else 'empty'}"
    if not tensor.numel() and tensor.shape[-1] > 0:
        yield f"{name} is empty, but not in its last dimension"
    if tensor.numel() == 1:
        yield f"{name} has one element"
    if tensor.dim() > 1 and tensor.shape[1] == 1:
        yield f"{name} has one channel"
    if tensor.layout != torch.strided:
        yield f"{name} is sparse"
    elif not tensor.is_contiguous():
        yield f"{name} is not contiguous"
