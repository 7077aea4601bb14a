"""Fused attention, forward and backward, from the query, key, value and bias alone."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from pytest_amdgpu.numerics.host_call import HostCall, Reference, Unchecked, Violation
from pytest_amdgpu.numerics.references.chance import is_implausible_rate

BACKWARD_OF = {
    "_scaled_dot_product_flash_attention": "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_flash_attention_for_cpu": "_scaled_dot_product_flash_attention_for_cpu_backward",
    "_scaled_dot_product_efficient_attention": "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_cudnn_attention": "_scaled_dot_product_cudnn_attention_backward",
    "_scaled_dot_product_fused_attention_overrideable": "_scaled_dot_product_fused_attention_overrideable_backward",
    "_cudnn_attention_forward": "_cudnn_attention_backward",
    "_flash_attention_forward": "_flash_attention_backward",
    "_efficient_attention_forward": "_efficient_attention_backward",
}
BIAS_NAMES = ("attn_bias", "attn_mask", "bias")
_UNMODELLED = ("cu_seqlens_q", "seqlen_k", "seqused_k", "alibi_slopes", "block_table", "window_size", "q_descale")
_SCORES_AT_ONCE = 1 << 23
# Models hide keys with a bias of -10,000 or less. A row that hides them all drowns its scores in rounding.
_HIDING_BIAS = -9e3
# Below this, a weight that was kept may round to zero and look dropped.
_VISIBLE_WEIGHT = 1e-4


def swap_heads_in(call: HostCall, tensor: Tensor) -> Tensor:
    """Between the op's own order and (batch, head, position, feature)."""
    return tensor.transpose(1, 2) if call.op._opname.startswith(("_flash", "_efficient")) else tensor


def _operands(call: HostCall) -> list[Tensor]:
    if call["query"].dim() != 4 or any(call.first(name) is not None for name in _UNMODELLED):
        raise Unchecked("there is no reference for packed, paged or quantised attention")
    if call["dropout_p"] and "kept" not in call.remembered:
        raise Unchecked("its dropout mask could not be drawn again")
    return [swap_heads_in(call, call[name]) for name in ("query", "key", "value")]


def _bias(call: HostCall) -> Tensor | None:
    bias = call.first(*BIAS_NAMES)
    if bias is not None and bias.dtype == torch.bool:
        return torch.zeros_like(bias, dtype=call["query"].dtype).masked_fill(~bias, -math.inf)
    return bias if bias is not None and bias.numel() else None


def _hidden(call: HostCall, queries: int, keys: int) -> Tensor:
    """A GPU's flash kernel aligns the causal diagonal to the last key, and the others to the first."""
    name, mask_type = call.op._opname, call.first("custom_mask_type", default=0)
    to_last_key = ("flash" in name and "for_cpu" not in name) or mask_type == 2
    ahead = torch.arange(keys) - torch.arange(queries).unsqueeze(1) - (keys - queries if to_last_key else 0)
    left, right = call.first("window_size_left"), call.first("window_size_right")
    if mask_type or call.first("is_causal"):
        right = 0
    hidden = torch.zeros(queries, keys, dtype=torch.bool)
    if left is not None and left >= 0:
        hidden |= ahead < -left
    if right is not None and right >= 0:
        hidden |= ahead > right
    return hidden


def _blocks(
    call: HostCall, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Some rows at a time, to bound memory: their output, their weights, and which of them hide every key."""
    batch, heads, queries, features = query.shape
    keys, scale = key.shape[2], features**-0.5 if call["scale"] is None else call["scale"]
    group = torch.arange(heads) // (heads // key.shape[1])
    hidden = _hidden(call, queries, keys)
    step = max(1, _SCORES_AT_ONCE // (batch * heads * keys))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        offsets = query.new_zeros(()) if bias is None else bias.expand(batch, heads, queries, keys)[:, :, rows]
        offsets = torch.where(hidden[rows], -math.inf, offsets)
        highest = offsets.detach().amax(-1, keepdim=True)
        empty = highest == -math.inf
        if empty.any() and torch.__version__ < "2.5":
            raise Unchecked("before torch 2.5 a row that hides every key has no defined result")
        products = call.rounded(query[:, :, rows] * scale) @ key[:, group].mT
        # Worth zero. A kernel rounds the gradient of the scores, with or without the scale, but not the scores.
        products = products.detach() + call.rounded((products - products.detach()) / (scale or 1)) * (scale or 1)
        scores = products + offsets.masked_fill(empty, 0)
        weights = scores.softmax(-1).masked_fill(empty, 0)
        used = weights
        if call["dropout_p"]:
            used = weights * call["kept"][:, :, rows] / ((1 - call["dropout_p"]) or 1)
        output = call.rounded(used) @ value[:, group]
        if output.requires_grad:
            # Worth zero too. A kernel's backward subtracts a term made from the rounded output, and that can cancel.
            total = scores.logsumexp(-1, keepdim=True)
            output = output + (call.rounded(output.detach()) - output.detach()) * (total.detach() - total)
        yield rows, output, weights, ((highest < _HIDING_BIAS) & ~empty).expand(*output.shape[:3], 1)


def _forward(call: HostCall) -> list[Tensor]:
    query, key, value = _operands(call)
    outputs, drowned, kept, visible = [], [], 0, 0
    for rows, output, weights, all_hidden in _blocks(call, query, key, value, _bias(call)):
        outputs.append(output)
        drowned.append(all_hidden)
        if call["dropout_p"]:
            counted = (weights > _VISIBLE_WEIGHT) & ~all_hidden
            kept, visible = kept + int((call["kept"][:, :, rows] & counted).sum()), visible + int(counted.sum())
    if is_implausible_rate(kept, visible, 1 - call["dropout_p"]):
        raise Violation(f"keeps {kept / visible:.1%} of its weights, with a dropout of {call['dropout_p']:g}")
    call.undefined[0] = swap_heads_in(call, torch.cat(drowned, 2))
    return [swap_heads_in(call, torch.cat(outputs, 2))]


def _backward(has_bias_gradient: bool, call: HostCall) -> list[Tensor | None]:
    query, key, value = (operand.detach().requires_grad_() for operand in _operands(call))
    bias, upstream = _bias(call), swap_heads_in(call, call.first("grad_out", "grad_out_"))
    if bias is not None and has_bias_gradient and call.first("bias_requires_grad", default=True):
        bias.requires_grad_(call.first("grad_input_mask", default=[True])[-1])
    drowned = []
    for rows, output, _, all_hidden in _blocks(call, query, key, value, bias):
        (output * upstream[:, :, rows]).sum().backward()
        drowned.append(all_hidden & (upstream[:, :, rows] != 0).any(-1, keepdim=True))
    spoiled = torch.cat(drowned, 2)
    if spoiled.any():
        call.gap = "in part: a row that hides every key has no defined gradient"
        samples = spoiled.flatten(1).any(1).reshape(-1, 1, 1, 1)
        call.undefined = {0: swap_heads_in(call, spoiled), 1: samples, 2: samples, 3: spoiled.any()}
    grads = [None if x.grad is None else swap_heads_in(call, x.grad) for x in (query, key, value)]
    return [*grads, None if bias is None else bias.grad]


REFERENCES: dict[str, Reference] = {
    **dict.fromkeys(BACKWARD_OF, _forward),
    **{name: partial(_backward, "efficient" in name or "overrideable" in name) for name in BACKWARD_OF.values()},
}
