"""Large half-precision products and sums work in float32 and round once, as a GPU's do.

Most processors have no fast kernels for these, and the CPU's norms sum their parameters' gradients in half precision.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pytest_amdgpu.backends.sim.kernels import Kernel
from pytest_amdgpu.base.torch_private import OpOverload

aten = torch.ops.aten
_OPS = (aten.mm, aten.addmm, aten.bmm, aten.convolution_backward, aten.native_layer_norm_backward)
_LEAST_ELEMENTS = 1 << 14


def table() -> dict[OpOverload, Callable[..., Any]]:
    """Returns the kernels that work in float32, to be registered in place of the plain ones."""
    ops = {packet.default: packet.default for packet in _OPS}
    ops[aten.convolution_overrideable.default] = aten.convolution.default
    return {registered: Kernel(op, partial(_in_float32, op)) for registered, op in ops.items()}


def _in_float32(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    dtypes = {tensor.dtype for tensor in tensors}
    if dtypes not in ({torch.float16}, {torch.bfloat16}) or sum(map(torch.numel, tensors)) < _LEAST_ELEMENTS:
        return op(*args, **kwargs)
    result = op(*(arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)
    if isinstance(result, torch.Tensor):
        return result.to(tensors[0].dtype)
    return tuple(None if part is None else part.to(tensors[0].dtype) for part in result)
