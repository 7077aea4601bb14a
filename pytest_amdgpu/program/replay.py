"""Tries the one call that raised on the device again, on the CPU, to learn whose failure it was."""

from dataclasses import dataclass
from typing import Any

import torch

from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.parity.results import host_copy
from pytest_amdgpu.numerics.custom_kernels import has_cpu_kernel


@dataclass(frozen=True)
class FailedCall:
    text: str
    """Such as `aten::mm(float32[4, 8], float32[4, 8])`."""
    message: str
    fails_on_cpu: bool | None
    """None if it could not be tried there."""


def replay_on_cpu(op: OpOverload, args: Any, kwargs: dict[str, Any], error: Exception) -> FailedCall:
    operands = (f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors_in([args, kwargs]))
    return FailedCall(f"{op.name()}({', '.join(operands)})", str(error), _fails_on_cpu(op, args, kwargs, error))


def _fails_on_cpu(op: OpOverload, args: Any, kwargs: dict[str, Any], error: Exception) -> bool | None:
    # What does not fit the device might exhaust the host.
    if not has_cpu_kernel(op) or isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in str(error):
        return None
    try:
        args, kwargs = host_copy(args), {name: host_copy(value) for name, value in kwargs.items()}
    except Exception:  # the device may be lost
        return None
    try:
        op(*args, **kwargs)
    except Exception as refusal:
        return None if isinstance(refusal, NotImplementedError) or "not implemented for" in str(refusal) else True
    return False
