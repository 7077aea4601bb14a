"""Plain Triton kernels, as libraries write their own. Scripts hold this file's source."""

# Triton takes an annotation for the type that an argument is to be compiled with, so kernels have none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, import-untyped, import-not-found"
# ruff: noqa: ANN001, ANN201

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def pointwise_kernel(x, y, offsets, out, size, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    product = tl.load(x + index, inside).to(tl.float32) * tl.load(y + index, inside).to(tl.float32)
    bucket = tl.abs(tl.load(offsets + index, inside, other=0)) // 7 % 5
    tl.store(out + index, product + bucket.to(tl.float32), inside)


@triton.jit
def softmax_kernel(logits, out, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    index = tl.program_id(0) * width + column
    row = tl.load(logits + index, column < width, other=float("-inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + index, powers / tl.sum(powers, 0), column < width)


@triton.jit
def matmul_kernel(x, weight, out, height, width, depth, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, depth, 32):
        inner = start + tl.arange(0, 32)
        left = tl.load(x + rows * depth + inner[None, :], (rows < height) & (inner[None, :] < depth), other=0.0)
        right = tl.load(
            weight + columns * depth + inner[:, None], (columns < width) & (inner[:, None] < depth), other=0.0
        )
        total += tl.dot(left, right, allow_tf32=False)
    tl.store(out + rows * width + columns, total, (rows < height) & (columns < width))


def launch(kernel: str, **inputs: Any) -> torch.Tensor:
    """What a kernel leaves unwritten stays NaN."""
    if kernel == "pointwise":
        out = torch.full_like(inputs["x"], torch.nan)
        pointwise_kernel[(triton.cdiv(out.numel(), 1024),)](**inputs, out=out, size=out.numel(), BLOCK=1024)
    elif kernel == "softmax":
        out = torch.full_like(inputs["logits"], torch.nan)
        width = out.shape[-1]
        softmax_kernel[(out.numel() // width,)](inputs["logits"], out, width, BLOCK=triton.next_power_of_2(width))
    else:
        x, weight = inputs["x"], inputs["gate"]
        out = x.new_full((*x.shape[:-1], len(weight)), torch.nan)
        height = out.numel() // len(weight)
        grid = triton.cdiv(height, 64), triton.cdiv(len(weight), 64)
        matmul_kernel[grid](x, weight, out, height, *weight.shape, BLOCK=64)
    return out


def launched(block: object, device: torch.device, kernel: str) -> Any:
    """Runs a kernel in place of the block that computes the same."""

    def run(inputs: dict[str, torch.Tensor], upstream: object) -> dict[str, torch.Tensor]:
        inputs = {name: x.to(device, copy=True) for name, x in inputs.items()}
        out = launch(kernel, **inputs).cpu()
        return {"out": out, **{f"{name} afterwards": x.cpu() for name, x in inputs.items()}}

    return run
