"""Multiplies activations by weights, and lets the autotuner choose the tiling."""

import torch
import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"ROWS": 128, "COLS": 128, "STEP": 128}, num_warps=8, num_stages=3),
    triton.Config({"ROWS": 64, "COLS": 64, "STEP": 32}, num_warps=4, num_stages=2),
]


@triton.autotune(CONFIGS, key=["depth", "width"])
@triton.jit
def project(x, w, out, depth, width, ROWS: tl.constexpr, COLS: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, depth, STEP):
        inner = start + tl.arange(0, STEP)
        left = tl.load(x + rows[:, None] * depth + inner[None, :])
        right = tl.load(w + inner[:, None] * width + cols[None, :])
        total = tl.dot(left, right, total)
    tl.store(out + rows[:, None] * width + cols[None, :], total)


x = torch.randn(128, 512, device="cuda", dtype=torch.float16)
w = torch.randn(512, 128, device="cuda", dtype=torch.float16)
out = torch.empty(128, 128, device="cuda")
project[lambda meta: (128 // meta["ROWS"], 128 // meta["COLS"])](x, w, out, 512, 128)
torch.testing.assert_close(out, x.float() @ w.float(), atol=0.05, rtol=0.01)
print("ok")
