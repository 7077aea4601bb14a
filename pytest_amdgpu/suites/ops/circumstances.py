"""What sets one of an op's own samples apart from the others, so that a failure can be put down to it."""

from collections.abc import Iterator
from typing import Any

import torch

from pytest_amdgpu.results.triggers import EMPTY, HIGH_RANK, NAN, RANK_ABOVE_8, ZERO_D
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.signature import REQUIRED, Parameter

ORDINARY_RANK = 5


def circumstances(entry: Entry, case: Case) -> list[str]:
    tensors = [operand.value for operand in case.operands]
    rank = max((tensor.dim() for tensor in tensors), default=1)
    of_operands = {
        EMPTY: any(not tensor.numel() for tensor in tensors),
        ZERO_D: any(not tensor.dim() for tensor in tensors),
        HIGH_RANK: rank > ORDINARY_RANK,
        RANK_ABOVE_8: rank > 8,
        NAN: any(_holds_nan(tensor) for tensor in tensors),
    }
    parameters = entry.signatures.parameters(case).values()
    settings = (words for parameter in parameters for words in _setting(parameter, parameter.value_in(case)))
    return [*(name for name, holds in of_operands.items() if holds), *settings]


def _holds_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and bool(tensor.isnan().any())


def _setting(parameter: Parameter, value: Any) -> Iterator[str]:
    numbers = value if isinstance(value, list | tuple) else [value]
    if parameter.name.startswith(("dim", "pad")) and any(isinstance(n, int) and n < 0 for n in numbers):
        yield f"a negative {parameter.name}"
    if parameter.default is REQUIRED:
        return
    if value is None:
        yield f"no {parameter.name}"
    elif isinstance(value, bool | str):
        yield f"{parameter.name}={value!r}"
    elif isinstance(value, Operand) or repr(value) != repr(parameter.default):
        yield f"{parameter.name} set"
