"""How each op is called, and on what. Scripts copy these functions, so they use only `math`, `torch` and `F`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_amdgpu.suites.kernels.shapes import Operand, Shape


def make_tensor(
    seed: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    deviation: float = 1.0,
    mean: float = 0.0,
    order: Sequence[int] = (),
    period: int = 0,
    below: int = 0,
) -> Tensor:
    """Draws an operand on the CPU, the same for the same seed."""
    generator = torch.Generator().manual_seed(seed)
    if below:
        return torch.randint(below, tuple(shape), generator=generator)
    # Drawing every number would take longer than the kernel. No stride is a multiple of these primes.
    length, count = (65521, 65519, 65497, 65479)[seed], math.prod(shape)
    numbers = (torch.randn(length, generator=generator) * deviation + mean).to(dtype)
    order = order or range(len(shape))
    tensor = numbers.repeat(count // length + 1)[:count].view([shape[dim] for dim in order])
    tensor = tensor.permute([order.index(dim) for dim in range(len(shape))])
    return tensor.copy_(tensor[..., torch.arange(shape[-2]) % period, :]) if period else tensor


def dirty(results: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device, value: float) -> None:
    """Leaves `value` in the free blocks that the allocator will hand out for results of these shapes."""
    blocks = [torch.full(tuple(shape), value, dtype=dtype, device=device) for shape in results]
    del blocks


def evaluate(function: Callable[..., Tensor], operands: Sequence[Tensor], upstream: Tensor | None) -> list[Tensor]:
    """The output; or, with an upstream gradient, the gradients of the operands that can have one."""
    if upstream is None:
        return [function(*operands)]
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
    return list(torch.autograd.grad(function(*leaves), [x for x in leaves if x.requires_grad], upstream))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def bmm(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x, weight)


def attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    group = query.shape[1] // key.shape[1]
    if group > 1 and torch.__version__ >= "2.5":
        return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)
    if group > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int, padding: int) -> Tensor:
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    return convolve(x, weight, bias, stride, padding, groups=x.shape[1] // weight.shape[1])


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, list(weight.shape), weight, 1e-6)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, group_size: int) -> Tensor:
    return F.group_norm(x, x.shape[1] // group_size, weight, bias)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def silu(x: Tensor) -> Tensor:
    return F.silu(x)


def interpolate(x: Tensor, mode: str) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode=mode)


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    return F.embedding(ids, table)


_PLAIN = (linear, bmm, layer_norm, rms_norm, group_norm, softmax, gelu, gelu_tanh, silu, interpolate, embedding)
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{function.__name__: function for function in _PLAIN},
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), convolution),
    "scaled_dot_product_attention": attention,
}
UPSTREAM_SEED = 3


def function_of(shape: Shape) -> Callable[..., Tensor]:
    """Returns the function that computes a layer from its operands, with its options filled in."""
    return partial(FUNCTIONS[shape.op], **shape.options())


def recipe_of(operand: Operand) -> dict[str, Any]:
    """The arguments of `make_tensor` that are not its defaults."""
    plain = asdict(Operand(operand.name, ()))
    return {name: value for name, value in asdict(operand).items() if value != plain[name]}
