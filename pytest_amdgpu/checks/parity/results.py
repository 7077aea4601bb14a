"""What an op returns and writes, as tensors on the CPU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.torch_private import OpOverload

Place = tuple[int | str, int]
"""A result's position or a written argument's name, and the position in that list of tensors."""
Results = dict[Place, Tensor]

RETURN_A_NUMBER = ("_local_scalar_dense", "equal")
# The schemas of most BatchNorm kernels don't declare these writes.
_RUNNING_STATISTICS = ("running_mean", "running_var")


def host_copy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [host_copy(item) for item in value]
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True).resolve_conj().resolve_neg()
    return torch.device("cpu") if isinstance(value, torch.device) else value


def written_by(op: OpOverload) -> list[str]:
    updates = "batch_norm" in op._opname and "backward" not in op._opname
    return [
        argument.name
        for argument in op._schema.arguments
        if (argument.alias_info and argument.alias_info.is_write) or (updates and argument.name in _RUNNING_STATISTICS)
    ]


def as_list(returned: Any, op: OpOverload) -> list[Any]:
    """One entry for each result in the op's schema."""
    count = len(op._schema.returns)
    if op._opname in RETURN_A_NUMBER:
        return [torch.tensor(returned, dtype=torch.float64 if isinstance(returned, float) else None, device="cpu")]
    return list(returned) if count > 1 else [returned][:count]


def by_place(named: Iterable[tuple[int | str, Any]]) -> Results:
    found: Results = {}
    for name, value in named:
        for index, part in enumerate(value if isinstance(value, list | tuple) else [value]):
            if isinstance(part, Tensor):
                found[name, index] = part
    return found
