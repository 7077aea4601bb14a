"""Allows for a backend that numbers max pooling's indices in its own way, as DirectML does.

Max pooling computes indices for its backward op, whether or not the program asked for them. So they count only once the
program uses them, and the backward op is judged from the pooled input.
"""

import math
import re
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.numerics.compare import identical
from pytest_amdgpu.numerics.host_call import HostCall

T = TypeVar("T")
_POOLING = re.compile(r"(?:adaptive_|fractional_)?max_pool(\d)d(?:_with_indices)?(_backward)?")


def pools_with_indices(op: OpOverload) -> bool:
    """Whether an op is a max pooling that also returns where its maxima are."""
    return bool(_POOLING.fullmatch(op._opname)) and len(op._schema.returns) == 2


def _backward_dims(op: OpOverload) -> int:
    """How many dimensions a pooling's backward op has pooled over. Zero for any other op."""
    found = _POOLING.fullmatch(op._opname)
    return int(found[1]) if found and found[2] else 0


class UnseenIndices(Generic[T]):
    """Keeps what is wrong with a pooling's indices until an op other than its backward reads them."""

    def __init__(self) -> None:
        self._findings: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def keep(self, indices: Tensor, finding: T) -> None:
        self._findings[indices] = finding

    def of(self, tensors: list[Tensor]) -> list[T]:
        """The findings about these tensors, or about those of which they are views."""
        if not self._findings:
            return []
        return [self._findings[x] for given in tensors for x in (given, given._base) if _is_in(x, self._findings)]

    def read_by(self, op: OpOverload, tensors: list[Tensor]) -> list[T]:
        return [] if not self._findings or _backward_dims(op) else self.of(tensors)


def _is_in(tensor: Tensor | None, findings: WeakIdKeyDictionary) -> bool:
    return tensor is not None and tensor in findings


def replace_foreign_indices(call: HostCall) -> None:
    """Makes a backward op's reference use the CPU's indices, unless the device's point at the maxima."""
    if not (dims := _backward_dims(call.op)) or "indices" not in call.arguments:
        return
    x, given = call["self"].double(), call["indices"]
    if call.op._opname.startswith("fractional"):  # its windows are random, so they can't be found again
        return
    forward = getattr(torch.ops.aten, call.op._opname.removesuffix("_backward"))
    if call.op._opname.startswith("adaptive"):
        maxima, indices = forward(x, call["grad_output"].shape[-dims:])
    else:
        maxima, indices = forward(x, *(call[n] for n in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")))
    planes = x.flatten(-dims)
    if (given.dtype, given.shape) == (indices.dtype, indices.shape):
        in_range = bool(((given >= 0) & (given < planes.shape[-1])).all())
        if in_range and identical(planes.gather(-1, given.flatten(-dims)), maxima.flatten(-dims)):
            return
    call.remembered["indices"] = indices


def with_cpus_ties(call: HostCall, actual: Tensor, expected: Tensor) -> Tensor:
    """The gradient of a pooling whose indices were replaced, as if each tie had fallen as on the CPU.

    Only the total over the equal inputs of a plane is fixed. They share its error, in a way that keeps its norm.
    """
    if "indices" not in call.remembered or actual.shape != expected.shape or not actual.numel():
        return actual
    planes = call["self"].double().reshape(-1, math.prod(actual.shape[-_backward_dims(call.op) :]))
    values = planes.unique(return_inverse=True)[1]
    keys = values * len(planes) + torch.arange(len(planes)).unsqueeze(1)
    _, group, sizes = keys.flatten().unique(return_inverse=True, return_counts=True)
    errors = torch.bincount(group, (actual.double() - expected).flatten()) / sizes.sqrt()
    shared = errors[group].reshape(actual.shape)
    return torch.where(shared.isfinite(), expected + shared, actual).to(actual.dtype)
