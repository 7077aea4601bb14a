"""Products with int4 weights, in the form that GPUs have. The CPU's kernels have other names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.torch_private import OpOverload


def _pack(pairs: Tensor, inner_tiles: int) -> Tensor:
    """The layout is the device's own business."""
    return torch.stack([pairs >> 4, pairs & 15], 2).flatten(1).int()


def _product(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    scales, zeros = scales_and_zeros.repeat_interleave(group, 0).unbind(2)
    return (x.float() @ ((packed.T - 8) * scales + zeros).float()).to(x.dtype)


KERNELS: dict[OpOverload, Callable[..., Any]] = {
    torch.ops.aten._convert_weight_to_int4pack.default: _pack,
    torch.ops.aten._weight_int4pack_mm.default: _product,
}
