"""Turns numbers back into the tensors that they were.

torch wraps the 2 of `x % 2`, and a traced model's constants, in tensors. Such a tensor reaches a dispatch mode as a
Python number, which most ops refuse.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy
import torch

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload

_NUMBERS = (int, float, bool, complex)


def rewrapped(op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """The positional arguments, in a form that the op accepts."""
    for position in tensor_positions(op):
        if position < len(args) and type(args[position]) in _NUMBERS:
            beside = next((x for x in reversed(args) if isinstance(x, torch.Tensor)), None)
            args = (*args[:position], as_tensor(args[position], beside), *args[position + 1 :])
    return args


@cache
def tensor_positions(op: OpOverload) -> list[int]:
    """Where the op wants a tensor, and takes no number for one."""
    if torch_private.takes_numbers_as_tensors(op._opname):
        return []
    return [n for n, x in enumerate(op._schema.arguments) if not x.kwarg_only and str(x.type) == "Tensor"]


def as_tensor(number: complex, beside: torch.Tensor | None) -> torch.Tensor:
    """A tensor that gives the same dtype as the number would, in an op with `beside`."""
    whole = torch.from_numpy(numpy.asarray(number))
    if beside is None or torch.result_type(beside, whole) == (wanted := torch.result_type(beside, number)):
        return whole
    return whole.to(wanted)
