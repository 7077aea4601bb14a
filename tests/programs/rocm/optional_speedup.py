"""Uses a faster library where it is installed, and torch's own kernel elsewhere."""

import torch
import torch.nn.functional as F

try:
    import flash_attn
except ImportError:
    flash_attn = None


def attend(q, k, v):  # (batch, length, heads, size)
    if flash_attn is not None:
        return flash_attn.flash_attn_func(q, k, v, causal=True)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


q, k, v = (torch.randn(1, 128, 4, 64, device="cuda", dtype=torch.float16) for _ in range(3))
assert attend(q, k, v).shape == q.shape
print("ok")
