"""Squashes scores with the card's quick approximation of tanh."""

import torch
import triton
import triton.language as tl


@triton.jit
def quick_tanh(value):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [value], tl.float32, True, 1)


@triton.jit
def squash(scores, out, limit, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, limit * quick_tanh(tl.load(scores + index) / limit))


scores = torch.randn(1024, device="cuda") * 10
out = torch.empty_like(scores)
squash[(4,)](scores, out, 5.0, BLOCK=256)
torch.testing.assert_close(out, 5 * torch.tanh(scores / 5), atol=0.02, rtol=0.01)
print("ok")
