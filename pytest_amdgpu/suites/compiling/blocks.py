"""The blocks that models hand to the compiler, written as those models write them.

A comparison, a rounding or a choice reads only inputs or integers. On a computed float, rounding could tip it.
"""

from pytest_amdgpu.suites.compiling.program import Program

TRAINED = {
    "rms_norm": """
        residual = x + y
        variance = residual.float().pow(2).mean(-1, keepdim=True)
        normed = residual.float() * torch.rsqrt(variance + 1e-6)
        out = weight * normed.to(x.dtype)
        head_normed = q * torch.rsqrt(q.float().square().mean(-1, keepdim=True) + 1e-6).to(q.dtype)
    """,
    "layer_norm": """
        normed = F.layer_norm(x + 2, weight.shape, weight, bias)
        modulated = normed * (1 + y[:, :1]) + y[:, -1:]
    """,
    "group_norm": """
        normed = F.group_norm(image, 8)
        active = F.silu(normed)
        upsampled = F.pixel_shuffle(active, 2)
    """,
    "rotary": """
        angles = positions[:, None, :, None].float() * frequencies.detach().float()
        cos = angles.cos().to(q.dtype)
        sin = angles.sin().to(q.dtype)
        turned = torch.cat([-q[..., 32:], q[..., :32]], -1)
        by_halves = q * torch.cat([cos, cos], -1) + turned * torch.cat([sin, sin], -1)
        even = k[..., 0::2] * cos - k[..., 1::2] * sin
        odd = k[..., 0::2] * sin + k[..., 1::2] * cos
        interleaved = torch.stack([even, odd], -1).flatten(-2)
    """,
    "gated_mlp": """
        gates = F.linear(x, gate)
        values = F.linear(x, up)
        swiglu = F.silu(gates) * values
        out = F.linear(swiglu, down)
        geglu = F.gelu(x, approximate="tanh") * y
    """,
    "masked_softmax": """
        index = torch.arange(scores.shape[-1], device=scores.device)
        causal = index[:, None] >= index
        unpadded = index < lengths[:, None, None, None]
        capped = 5 * torch.tanh(scores / 5)
        masked = capped.masked_fill(~(causal & unpadded), float("-inf"))
        attention = masked.softmax(-1, dtype=torch.float32).to(scores.dtype)
    """,
    "cross_entropy": """
        targets = token_ids.masked_fill(token_ids % 5 == 0, -100).flatten()
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets)
        embedded = F.embedding(token_ids, down)
    """,
}
INFERRED = {
    "sampling": """
        greedy = logits.gather(-1, logits.argmax(-1, keepdim=True))
        least = logits.topk(20).values[..., -1:]
        top_k = logits.masked_fill(logits < least, float("-inf"))
        probabilities = (top_k.float() / 0.7).softmax(-1)
        ranked = probabilities.sort(descending=True).values
        left_of_top_p = (0.9 - ranked.cumsum(-1)).clamp(min=0)
    """,
    "kv_cache": """
        cache = k.index_copy(2, slot, q[:, :, -1:])
        repeated = cache[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
        slid = torch.cat([repeated[:, :, 1:], repeated[:, :, :1]], 2)
        padded = F.pad(x, (0, 3, 2, 0))
    """,
}
INTEGER = {
    "positions": """
        index = torch.arange(offsets.shape[1] * offsets.shape[2], device=offsets.device)
        row = index // offsets.shape[2]
        column = index % offsets.shape[2]
        window = row // 7 * 100 + column % 7
        page = positions // page_size
        within_page = positions % page_size
        bucket = offsets // 12
        wrapped = offsets % 12
        clipped = offsets.clamp(-128, 127).abs() + torch.where(offsets > 0, 16, 0)
    """,
    "integer_division": """
        floored = offsets // divisors
        truncated = torch.div(offsets, divisors, rounding_mode="trunc")
        remainder = offsets % divisors
        fmod = torch.fmod(offsets, divisors)
        large_floored = large // divisors
        large_remainder = large % divisors
        narrow = (large >> 32).int()
        narrow_floored = narrow // divisors.int()
        narrow_remainder = narrow % divisors.int()
        unpacked = (narrow >> 4 & 15) - 8
    """,
    "masks": """
        index = torch.arange(positions.shape[1], device=positions.device)
        distance = index[:, None] - index
        sliding = (distance >= 0) & (distance < 5)
        chunked = index[:, None] // 6 == index // 6
        document = (positions % 4 == 0).cumsum(-1)
        allowed = (sliding | chunked) & (document[:, :, None] == document[:, None, :])
        visible = allowed & (index < lengths[:, None, None])
        count = visible.sum(-1)
        sees_any = visible.any(-1)
        sees_all = (visible | (distance > 2)).all(1)
    """,
}
BLOCKS = {name: Program.of(text) for name, text in (TRAINED | INFERRED | INTEGER).items()}

TRITON = {
    "pointwise": Program.of("out = x * y + (offsets.abs() // 7 % 5).to(x.dtype)"),
    "softmax": Program.of("out = logits.softmax(-1)"),
    "matmul": Program.of("out = F.linear(x, gate)"),
}
"""What each of the plain Triton kernels computes."""

_LAYERS = 60
GRAPHS = {
    "decode": Program.of("""
        cache = k.index_copy(2, slot, q[:, :, -1:])
        products = q[:, :, :1] @ cache.mT / 8
        future = torch.arange(k.shape[2], device=k.device) > slot
        attention = products.masked_fill(future, float("-inf")).softmax(-1)
        attended = attention @ cache
    """),
    # These become memset and memcpy nodes. What is added in place shows if a replay does not clear it.
    "fills_and_copies": Program.of("""
        cleared = torch.empty_like(x).zero_().add_(x)
        copied = torch.empty_like(y).copy_(y).add_(cleared)
        total = copied.float().square().sum()
    """),
    # Some runtimes read stale inputs only in graphs of 200 nodes or more.
    "long": Program.of(
        "layer0 = x.float().clone()\n"
        + "\n".join(
            f"layer{n + 1} = layer{n}.roll(1, 1) * 0.9 + y * (positions[..., None] % 3)" for n in range(_LAYERS)
        )
    ),
    "mlp": BLOCKS["gated_mlp"],
    "reduce_overhead": BLOCKS["rms_norm"],
}
