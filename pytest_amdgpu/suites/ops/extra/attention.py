"""Attention through each of a GPU's kernels."""

from collections.abc import Iterator
from functools import partial

import torch

from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.samples import FLOATS, Maker, sampled_entry
from pytest_amdgpu.suites.ops.traits import ATTENTION_KERNELS


def entries() -> Iterator[Entry]:
    """Yields an op for each attention kernel that can be asked for by name."""
    for variant, kernel in ATTENTION_KERNELS.items():
        name = f"nn.functional.scaled_dot_product_attention.{variant}"
        dtypes = ("float16", "bfloat16") if variant == "flash" else FLOATS[:3]
        yield sampled_entry(name, attention_with, partial(_attention, kernel), dtypes, differentiable=True)


def attention_with(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    kernel: str,
    dropout_p: float = 0.0,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Forces one of a GPU's attention kernels. Other devices have only their usual one."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    usual = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    grouped = {"enable_gqa": True} if enable_gqa else {}  # torch 2.4 lacks the argument
    with sdpa_kernel([getattr(SDPBackend, kernel)] if query.is_cuda or kernel == "MATH" else usual):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **grouped
        )


def _attention(kernel: str, new: Maker) -> Iterator[Case]:
    for batch, heads, queries, keys, width in ((2, 2, 9, 9, 16), (1, 4, 62, 62, 128), (2, 2, 1, 70, 64)):
        operands = [new((batch, heads, length, width), -1, 1) for length in (queries, keys, keys)]
        yield new.case(*operands, kernel=kernel)
        if queries == keys:
            yield new.case(*operands, is_causal=True, scale=0.2, kernel=kernel)
        if kernel != "FLASH_ATTENTION":  # it takes no mask
            yield from (new.case(*operands, mask, kernel=kernel) for mask in new.masks(batch, heads, queries, keys))
