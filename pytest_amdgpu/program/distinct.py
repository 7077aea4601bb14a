"""Tells a program's new calls from its repeats in microseconds, and bounds the work for shapes that keep changing.

A `Call` says the same as the signatures here, but takes too long to make for every op of a program.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.torch_private import OpOverload

Signature = tuple[Any, ...]

_PLAIN = {int, str, type(None), torch.dtype, torch.layout, torch.memory_format}
_ON_HOST = ("cpu", "meta")
_ROUNDS, _CALLS_IN_A_ROUND, _ELEMENTS_IN_A_ROUND = 128, 256, 250_000
"""An op may bring new shapes in this many steps, and in fewer if its tensors are large."""
_EXACT_UP_TO = 8


@dataclass(eq=False, slots=True)
class Distinct:
    """What is known of one distinct call."""

    number: int = 0
    """Its place in the log of calls, from 1. Zero until it is logged."""
    is_exact: bool = True
    """False if it stands for calls of similar sizes."""
    is_due: bool = True
    """Whether a repeat needs more than running."""
    checks: int = 0
    tries: int = 0
    last_pass: int = -1
    is_wrong: bool = False
    falls_back: bool = False


@dataclass(slots=True)
class _Allowance:
    """That of the calls which differ only in sizes and numbers."""

    spent: float = 0.0
    step: int = -1
    calls_left: int = 0


class DistinctCalls:
    """The calls that a process has made. Look a signature up in `exact`, and ask `add` for one that is not there."""

    def __init__(self) -> None:
        self.exact: dict[Signature, Distinct] = {}
        self._similar: dict[Signature, Distinct] = {}
        self._allowances: dict[Signature, _Allowance] = {}

    def add(self, signature: Signature, step: int) -> Distinct:
        """Once its op's allowance is spent, a call is new only if its sizes are of a new class."""
        op, *arguments = signature
        allowance = self._allowances.setdefault((op, _without_numbers(arguments)), _Allowance())
        if allowance.step != step or not allowance.calls_left:
            if allowance.spent >= _ROUNDS:
                return self._similar.setdefault((op, _by_class(arguments)), Distinct(is_exact=False))
            allowance.spent += 1 + _elements(arguments) / _ELEMENTS_IN_A_ROUND
            allowance.step, allowance.calls_left = step, _CALLS_IN_A_ROUND
        allowance.calls_left -= 1
        return self.exact.setdefault(signature, Distinct())

    def renew_allowances(self) -> None:
        """For a new model, or a new use of one."""
        self._allowances.clear()


def signature_of(op: OpOverload, args: Iterable[Any], kwargs: dict[str, Any]) -> tuple[Signature, bool]:
    """Returns a key that a call shares with its repeats, and whether the call involves a device."""
    parts: list[Any] = [id(op), torch.is_grad_enabled(), torch.is_inference_mode_enabled()]
    on_device = _describe(args, parts)
    if kwargs:
        parts += kwargs
        on_device |= _describe(kwargs.values(), parts)
    return tuple(parts), on_device


def _describe(values: Iterable[Any], parts: list[Any]) -> bool:
    on_device = False
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            parts.append(value)
        elif isinstance(value, Tensor):
            on_host = value.is_cpu or value.is_meta
            on_device = on_device or not on_host
            try:
                layout = value.shape, value.stride(), value.storage_offset() > 0
            except RuntimeError:  # sparse and nested tensors have no strides
                parts.append((value.dtype, value.layout, on_host))
            else:
                parts.append((value.dtype, on_host, value.requires_grad, *layout))
        elif kind is list or kind is tuple:
            items: list[Any] = []
            on_device |= _describe(value, items)
            parts.append(tuple(items))
        elif kind is float:
            parts.append(_float(value))
        elif kind is torch.device:
            on_device = on_device or value.type not in _ON_HOST
            parts.append(value)
        else:  # as a dictionary's key, True would be 1
            parts.append(str(value) if kind is bool else kind)
    return on_device


@lru_cache(1024)
def _float(value: float) -> complex:
    """A number that someone typed counts as itself. One that is computed, such as a learning rate, counts by its size.

    The imaginary part keeps these two apart, and both from integers.
    """
    return complex(value, 1) if value == float(f"{value:.3g}") else _magnitude(value)


def _magnitude(value: float) -> complex:
    return complex(math.frexp(value)[1] // 8, 2 if value > 0 else 3)


def _without_numbers(parts: Iterable[Any]) -> Signature:
    return tuple(
        [_without_numbers(x) if isinstance(x, tuple) else None if type(x) in (int, complex) else x for x in parts]
    )


def _by_class(parts: Iterable[Any]) -> Signature:
    return tuple([_by_class(x) if isinstance(x, tuple) else _class_of(x) for x in parts])


def _class_of(part: Any) -> Any:
    """Libraries choose kernels by a size's magnitude and alignment."""
    if type(part) is int and abs(part) > _EXACT_UP_TO:
        return part > 0, part.bit_length(), part % 2, part % 8 == 0
    return _magnitude(part.real) if type(part) is complex and part.imag == 1 else part


def _elements(parts: Iterable[Any]) -> int:
    return sum(x.numel() if isinstance(x, torch.Size) else _elements(x) for x in parts if isinstance(x, tuple))
