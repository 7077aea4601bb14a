"""The vendors' convolutions and grid sampler, and the forms of products whose result is wider than their input."""

from functools import partial

import torch
from torch import Tensor

from pytest_amdgpu.numerics.host_call import HostCall, Reference, gradients


def _convolution(call: HostCall) -> list[Tensor]:
    x, name = call["self"], call.op._opname
    geometry = call["stride"], call["padding"], call["dilation"], name.endswith("transpose")
    groups = call.first("groups", default=x.shape[1])
    output = torch.convolution(
        x, call["weight"], call.first("bias"), *geometry, call.first("output_padding", default=[0]), groups
    )
    if name.endswith("add_relu"):
        output = call.rounded(output) + call["z"] * (1 if call["alpha"] is None else call["alpha"])
    return [output.relu() if name.endswith("relu") else output]


def _product(left: str, right: str, call: HostCall) -> list[Tensor]:
    product = call[left] @ call[right] * call.first("alpha", default=1)
    return [product + call["self"] * call["beta"] if call.first("beta") else product]


def _sampled(x: Tensor, grid: Tensor) -> list[Tensor]:
    return [torch.nn.functional.grid_sample(x, grid, align_corners=True)]


_CONVOLUTIONS = ("convolution", "convolution_transpose", "convolution_relu", "convolution_add_relu")
_OPERANDS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
REFERENCES: dict[str, Reference] = {
    **{f"{library}_{name}": _convolution for library in ("miopen", "cudnn") for name in _CONVOLUTIONS},
    **dict.fromkeys(("miopen_depthwise_convolution", "_conv_depthwise2d", "conv_depthwise3d"), _convolution),
    **{
        f"{name}.{overload}": partial(_product, *operands)
        for name, operands in _OPERANDS.items()
        for overload in ("dtype", "dtype_out")
    },
    "cudnn_grid_sampler": lambda call: _sampled(call["self"], call["grid"]),
    "cudnn_grid_sampler_backward": lambda call: gradients(
        _sampled, [call["self"], call["grid"]], [call["grad_output"]]
    ),
    "_masked_scale": lambda call: [call["self"] * call["mask"] * call["scale"]],
}
