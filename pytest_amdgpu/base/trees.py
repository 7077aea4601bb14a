"""Finds and moves the tensors in whatever models take and return.

torch's pytree sees only registered types. Models also pass dataclasses, mappings and objects of their own, some of
which refer to themselves, so those are walked here.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import ModuleType, NoneType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from pytest_amdgpu.base import torch_private

_MOST_DEPTH = 12
_PLAIN_CONTAINERS = {tuple, list, dict}
_NO_CONTAINERS = {torch.Tensor, torch.nn.Parameter, int, float, bool, str, NoneType, torch.dtype, torch.device}


def named_leaves(value: Any, name: str = "output", within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each tensor and number, with the expression that reaches it."""
    if isinstance(value, torch.Tensor | int | float):
        yield name, value
    elif id(value) not in within and len(within) < _MOST_DEPTH:
        for step, part in _parts(value):
            yield from named_leaves(part, name + step, (*within, id(value)))


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Lists every tensor in a nested value."""
    return [leaf for _, leaf in named_leaves(value) if isinstance(leaf, torch.Tensor)]


def _parts(value: Any) -> list[tuple[str, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{field}", part) for field, part in zip(value._fields, value, strict=True)]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    if callable(value) or isinstance(value, ModuleType):
        return []
    return [(f".{field}", part) for field, part in getattr(value, "__dict__", {}).items()]  # such as a key-value cache


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A copy with the same types, in which every tensor is changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its batch sizes have to stay on the CPU
        data, sizes, *orders = value
        return PackedSequence(change(data), sizes, *map_tensors(change, orders))
    if isinstance(value, list | tuple):
        parts = [map_tensors(change, part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, part in value.items():
            mapping[key] = map_tensors(change, part)
        return mapping
    if not tensors_in(value):
        return value
    twin = copy.copy(value)
    for step, part in _parts(value):
        object.__setattr__(twin, step[1:], map_tensors(change, part))  # also for a frozen dataclass
    return twin


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to each leaf of an op's arguments.

    It runs for every case of the ops suite, and `tree_map` takes seven times as long.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(change, item) if type(item) in _PLAIN_CONTAINERS else change(item) for item in value])
    if kind is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    return change(value)


def leaves(value: Any) -> Iterator[Any]:
    """Everything in the containers that torch's pytree knows, as in an op's arguments and results."""
    found: list[Any] = []
    _add_leaves([value], found)
    return iter(found)


def _add_leaves(items: Iterable[Any], found: list[Any]) -> None:
    """Only unusual containers go to the pytree, which takes several times as long for the usual ones."""
    for item in items:
        kind = type(item)
        if kind is tuple or kind is list:
            _add_leaves(item, found)
        elif kind is dict:
            _add_leaves(item.values(), found)
        elif kind in _NO_CONTAINERS:
            found.append(item)
        else:
            found += torch_private.tree_leaves(item)
