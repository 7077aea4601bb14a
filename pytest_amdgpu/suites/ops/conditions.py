"""What sets one of an op's own samples apart, from which a report says when the op fails."""

from typing import Any, NamedTuple

import torch

from pytest_amdgpu.results.triggers import EMPTY, HIGH_RANK, NAN, RANK_ABOVE_8, ZERO_D
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.signature import REQUIRED

_ORDINARY_RANK = 5


class Conditions(NamedTuple):
    """A sample's distinctive traits."""

    words: list[str]
    """Such as an empty operand or an argument's value."""
    options: int
    """How many optional arguments it sets."""


def is_ordinary(case: Case) -> bool:
    """Empty and single elements often need no kernel, and many backends stop at some rank."""
    sizes = [x.value.numel() if x.value.dim() <= _ORDINARY_RANK else 0 for x in case.operands]
    return bool(sizes) and min(sizes) > 0 and max(sizes) > 1


def conditions_of(entry: Entry, case: Case) -> Conditions:
    """Describes a sample's operands, and then its arguments in order."""
    words, options = _of_operands([operand.value for operand in case.operands]), 0
    for name, parameter in entry.signatures.parameters(case).items():
        value, default = parameter.value_in(case), parameter.default
        if name.startswith(("dim", "pad")) and _is_negative(value):
            words.append(f"a negative {name}")
        if default is REQUIRED:
            continue
        is_set = value is not default and (isinstance(value, Operand) or repr(value) != repr(default))
        options += is_set
        if value is None:
            words.append(f"no {name}")
        elif isinstance(value, bool | str):
            words.append(f"{name}={value!r}")
        elif is_set:
            words.append(f"{name} set")
    return Conditions(words, options)


def _of_operands(tensors: list[torch.Tensor]) -> list[str]:
    ranks = [tensor.dim() for tensor in tensors] or [1]
    holds = {
        EMPTY: 0 in map(torch.numel, tensors),
        ZERO_D: 0 in ranks,
        HIGH_RANK: max(ranks) > _ORDINARY_RANK,
        RANK_ABOVE_8: max(ranks) > 8,
        NAN: any(map(_holds_nan, tensors)),
    }
    return [name for name in holds if holds[name]]


def _holds_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and bool(tensor.isnan().any())


def _is_negative(value: Any) -> bool:
    return any(isinstance(n, int) and n < 0 for n in (value if isinstance(value, list | tuple) else [value]))
