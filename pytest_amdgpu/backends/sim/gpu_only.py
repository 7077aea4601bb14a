"""Dtypes in which GPUs have a kernel and the CPU has none. Libraries use them as soon as a tensor is not on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.torch_private import OpOverload

aten = torch.ops.aten
_IN_HALF_TOO = (
    *(aten.avg_pool3d, aten.avg_pool3d_backward, aten._cdist_forward, aten._cdist_backward),
    *(aten._upsample_bilinear2d_aa, aten._upsample_bilinear2d_aa_backward),
    *(aten._upsample_bicubic2d_aa, aten._upsample_bicubic2d_aa_backward),
)


def _histc(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    wide = values if values.is_floating_point() else values.double()
    counts: Tensor = aten.histc.default(wide, *args, **kwargs)
    return counts.to(values.dtype)


def _through_float32(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype not in (torch.float16, torch.bfloat16):
        return op(*args, **kwargs)
    return op(*(arg.float() if isinstance(arg, Tensor) else arg for arg in args), **kwargs).to(args[0].dtype)


KERNELS: dict[OpOverload, Callable[..., Any]] = {
    aten.histc.default: _histc,
    **{packet.default: partial(_through_float32, packet.default) for packet in _IN_HALF_TOO},
}
