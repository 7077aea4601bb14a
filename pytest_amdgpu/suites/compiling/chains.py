"""Chains of pointwise ops and reductions for the compiler to fuse, dealt by a seed."""

import random
import re

from pytest_amdgpu.suites.compiling.program import Program

CHAINS = 6
# Each keeps the shape, passes an error in `h` on, and is smooth in it. Ops with a kink or a step read `y`, an input.
POINTWISE = (
    *(f"h / 2 + h.{name}()" for name in ("tanh", "sigmoid", "sin", "cos", "erf", "atan", "asinh")),
    *(f"h / 2 + F.{name}(h)" for name in ("silu", "gelu", "softplus")),
    *(f"h + (y.square() + 0.5).{name}()" for name in ("log", "log1p", "sqrt", "rsqrt", "reciprocal", "log2", "log10")),
    *(f"h + (y / 4).{name}()" for name in ("exp", "expm1", "exp2", "sinh", "cosh")),
    *(f"h + (y / 8).{name}()" for name in ("asin", "acos", "atanh", "tan")),
    *(f"h + F.{name}(y)" for name in ("elu", "hardtanh", "leaky_relu")),
    *(f"h + y.{name}(0.5)" for name in ("fmod", "remainder")),
    *(f"h + y.{name}()" for name in ("abs", "relu", "floor", "ceil", "round", "trunc", "sign")),
    "h + (y.square() + 2).acosh()",
    "h + torch.atan2(y, weight + 1)",
    "h + torch.logical_xor(torch.logical_and(y <= 1, y != 0), torch.logical_or(y < -1, bias >= 0))",
    "h + (torch.logical_not((y / (y > 0)).isinf()) ^ (y * (y < 0)).rsqrt().isnan())",
    "h * weight - bias",
    "h / (1 + y.abs())",
    "h + (y.abs() + 0.5) ** 1.5 / 2",
    "h + y.clamp(-0.5, 1)",
    "h + torch.maximum(y, bias) - torch.minimum(y, weight)",
    "torch.where(y > 0.25, h, -h / 2)",
    "torch.lerp(h, y, 0.25)",
    "h.flip(1) + y.roll(3, -1)",
)
REDUCTIONS = (
    "h - h.mean(-1, keepdim=True) / 2",
    "h + h.sum(1, keepdim=True) / 32",
    "h + h.square().mean().sqrt()",
    "h + y.amax(-1, keepdim=True) / 2",
    "h + y.amin(1, keepdim=True) / 2",
    "h / (h.var(-1, keepdim=True) + 0.5).sqrt()",
    "h + h.std((0, 1), keepdim=True) / 2",
    "h - h.logsumexp(-1, keepdim=True) / 4",
    "h + 4 * h.softmax(1)",
    "h + y.log_softmax(-1) / 4",
    "h + (y.float().cumsum(-1) / 16).to(y.dtype)",
    "h + torch.linalg.vector_norm(y, dim=-1, keepdim=True) / 16",
)


def chain(number: int, seed: int) -> Program:
    """The chains of one seed hold every op once between them."""
    generator = random.Random(seed)
    hands = [generator.sample(ops, len(ops))[number::CHAINS] for ops in (POINTWISE, REDUCTIONS)]
    links = [link for hand in hands for link in hand]
    generator.shuffle(links)
    names = ["x", *(f"h{n + 1}" for n in range(len(links)))]
    return Program(tuple(f"{names[n + 1]} = " + re.sub(r"\bh\b", names[n], link) for n, link in enumerate(links)))
