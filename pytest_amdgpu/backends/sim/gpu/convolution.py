"""MIOpen's and cuDNN's convolutions. As on a GPU, they run beneath `aten::convolution`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.backends.sim import kernels
from pytest_amdgpu.backends.sim.gpu.paths import Paths, wide

aten = torch.ops.aten


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    return aten.convolution(wide(x), wide(weight), wide(bias), *geometry).to(x.dtype)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Any:
    padding, stride, dilation, groups = args[:4]
    return _convolve(x, weight, bias, stride, padding, dilation, False, [0], groups)


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Any:
    padding, output_padding, stride, dilation, groups = args[:5]
    return _convolve(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _choose(library: str, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    dtypes = {tensor.dtype for tensor in (x, weight, bias) if tensor is not None}
    if not torch.backends.cudnn.enabled or dtypes not in ({torch.float32}, {torch.float16}, {torch.bfloat16}):
        return aten.convolution(x, weight, bias, *geometry)
    name, sizes = "convolution", [padding, stride, dilation, groups]
    if transposed:
        name, sizes = "convolution_transpose", [padding, output_padding, stride, dilation, groups]
    elif library == "miopen" and groups == x.shape[1] > 1:
        name = "depthwise_convolution"
    kernel = kernels.Kernel(kernels.overload(f"aten::{library}_{name}"))
    if library == "miopen":
        return kernel.run_hooked([x, weight, bias, *sizes, False, False], {})
    output = kernel.run_hooked([x, weight, *sizes, False, False, False], {})
    return output if bias is None else output.add_(bias.reshape(-1, *[1] * (x.dim() - 2)))


def paths(library: str) -> Paths:
    """Returns the convolution kernels of `library`, which is "miopen" or "cudnn"."""
    table: dict[str, Any] = {"convolution": partial(_choose, library)}
    if library == "miopen":
        table["miopen_convolution"] = table["miopen_depthwise_convolution"] = _plain
        table["miopen_convolution_transpose"] = _transposed
    else:
        table["cudnn_convolution"] = lambda x, weight, *args: _plain(x, weight, None, *args)
        table["cudnn_convolution_transpose"] = lambda x, weight, *args: _transposed(x, weight, None, *args)
    return Paths(table)
