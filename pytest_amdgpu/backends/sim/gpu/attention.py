"""Flash, efficient and cuDNN attention. Like real ones they accumulate in float32 and round between their products."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from pytest_amdgpu.backends.sim.gpu.paths import HALVES, Paths, draw_seed, dropout_factors, wide

aten = torch.ops.aten


@dataclass
class Attention:
    """One call of attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    causal: bool
    scale: float | None
    from_bottom_right: bool = False

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the log-sum-exp and the seed."""
        seed = draw_seed() if self.dropout else torch.zeros((), dtype=torch.int64)
        scores = self._scores()
        peak = scores.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0.0)
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        output = self._rounded(weights * self._kept(scores, seed)) @ self._per_head(self.value)
        output = output / total.masked_fill(total == 0, 1)
        logsumexp = (peak + total.log()).masked_fill(total == 0, math.inf)
        by_position = output.to(self.query.dtype).transpose(1, 2).contiguous()
        return by_position.transpose(1, 2), logsumexp.squeeze(-1), seed

    def backward(self, grad: Tensor, output: Tensor, logsumexp: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
        scores, grad = self._scores(), wide(grad)
        weights, kept = (scores - logsumexp.unsqueeze(-1)).exp(), self._kept(scores, seed)
        grad_weights = grad @ self._per_head(self.value).mT * kept
        grad_scores = self._rounded(weights * (grad_weights - (grad * output).sum(-1, keepdim=True)))
        grads = (
            grad_scores @ self._per_head(self.key) * self._factor,
            self._per_group(grad_scores.mT @ wide(self.query) * self._factor),
            self._per_group(self._rounded(weights * kept).mT @ grad),
            grad_scores,
        )
        return tuple(each.to(self.query.dtype) for each in grads)

    @property
    def _factor(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _scores(self) -> Tensor:
        scores: Tensor = wide(self.query) @ self._per_head(self.key).mT * self._factor
        if self.bias is not None:
            scores += self.bias
        if self.causal:
            rows, columns = scores.shape[-2:]
            first_hidden = 1 + columns - rows if self.from_bottom_right else 1
            scores.masked_fill_(torch.ones(rows, columns, dtype=torch.bool).triu(first_hidden), -math.inf)
        return scores

    def _kept(self, scores: Tensor, seed: Tensor) -> Tensor | float:
        return dropout_factors(scores.shape, self.dropout, int(seed)) if self.dropout else 1.0

    def _rounded(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.query.dtype).to(tensor.dtype)

    def _per_head(self, tensor: Tensor) -> Tensor:
        return torch.repeat_interleave(wide(tensor), self.query.shape[1] // tensor.shape[1], 1)

    def _per_group(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 1, (self.key.shape[1], -1)).sum(2)


def _with_lengths(attention: Attention) -> tuple[Any, ...]:
    output, logsumexp, seed = attention.forward()
    lengths = attention.query.shape[2], attention.key.shape[2]
    return output, logsumexp, None, None, *lengths, seed, torch.zeros_like(seed), output.new_empty(0)


def _flash(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, causal: bool = False, *_: bool, scale: float | None = None
) -> tuple[Any, ...]:
    return _with_lengths(Attention(q, k, v, None, dropout, causal, scale, from_bottom_right=True))


def _flash_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    grad, q, k, v, output, logsumexp, *_, dropout, causal, seed, _offset = args
    attention = Attention(q, k, v, None, dropout, causal, scale, from_bottom_right=True)
    return attention.backward(grad, output, logsumexp, seed)[:3]


def _biased(args: tuple[Any, ...], scale: float | None) -> Attention:
    q, k, v, bias, _, *options = args
    return Attention(q, k, v, bias, options[0] if options else 0.0, any(options[1:2]), scale)


def _efficient(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    output, logsumexp, seed = _biased(args, scale).forward()
    wants_logsumexp = args[4]
    return output, logsumexp if wants_logsumexp else logsumexp[..., :0], seed, torch.zeros_like(seed)


def _efficient_backward(*args: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    grad, q, k, v, bias, output, logsumexp, seed, _, dropout, wanted, *causal = args
    grads = Attention(q, k, v, bias, dropout, any(causal), scale).backward(grad, output, logsumexp, seed)
    return *grads[:3], grads[3] if wanted[3] else None


def _cudnn(*args: Any, scale: float | None = None) -> tuple[Any, ...]:
    return _with_lengths(_biased(args, scale))


def _cudnn_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    grad, q, k, v, output, logsumexp, seed, _offset, bias, *_, dropout, causal = args
    return Attention(q, k, v, bias, dropout, causal, scale).backward(grad, output, logsumexp, seed)[:3]


def fused_kernel(library: str, attention: Attention, grouped: bool) -> SDPBackend | None:
    """The first of the allowed fused kernels that takes a call."""
    q, k, v, mask = attention.query, attention.key, attention.value, attention.bias
    flags = torch.backends.cuda
    if (
        all(x.dim() == 4 and x.numel() and x.stride(-1) == 1 and x.dtype == q.dtype for x in (q, k, v))
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and k.shape[:3] == v.shape[:3]
        and (q.shape[1] == k.shape[1] or (grouped and q.shape[1] % k.shape[1] == 0))
        and (mask is None or (mask.dtype in (torch.bool, q.dtype) and not attention.causal))
    ):
        half, equal_heads = q.dtype in HALVES, q.shape[3] == v.shape[3]
        aligned = all(x.shape[3] % (8 if half else 4) == 0 for x in (q, v))
        ungrouped, square = q.shape[1] == k.shape[1], q.shape[2] == k.shape[2]
        if flags.flash_sdp_enabled() and half and equal_heads and mask is None and (square or not attention.causal):
            return SDPBackend.FLASH_ATTENTION
        if flags.mem_efficient_sdp_enabled() and (half or q.dtype == torch.float32) and aligned and ungrouped:
            return SDPBackend.EFFICIENT_ATTENTION
        learned_mask = mask is not None and mask.requires_grad
        if library == "cudnn" and flags.cudnn_sdp_enabled() and half and aligned and not learned_mask:
            return SDPBackend.CUDNN_ATTENTION
    return None


def _choose(library: str, attention: Attention, grouped: bool) -> SDPBackend:
    if fused := fused_kernel(library, attention, grouped):
        return fused
    if not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    return SDPBackend.MATH


def _route(
    choose: Callable[[Attention, bool], SDPBackend],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    choice = choose(Attention(q, k, v, mask, dropout, causal, scale), enable_gqa)
    if choice == SDPBackend.MATH:
        return None
    if choice == SDPBackend.FLASH_ATTENTION:
        head = q.shape[3]
        padded = [pad(x, (0, -head % 8)) if head % 8 else x for x in (q, k, v)]
        scale = head**-0.5 if scale is None else scale
        return aten._scaled_dot_product_flash_attention(*padded, dropout, causal, scale=scale)[0][..., :head]
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
        mask = mask.expand(*q.shape[:3], k.shape[2])
    for_backward = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, mask))
    kernel = aten._scaled_dot_product_efficient_attention
    if choice == SDPBackend.CUDNN_ATTENTION:
        kernel = aten._scaled_dot_product_cudnn_attention
    return kernel(q, k, v, mask, for_backward, dropout, causal, scale=scale)[0]


def paths(library: str, choose: Callable[[Attention, bool], SDPBackend] | None = None) -> Paths:
    """Returns the fused attention kernels, and the route that chooses among them."""
    kernels: dict[str, Any] = {
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_efficient_attention": _efficient,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    }
    if library == "cudnn":
        kernels["_scaled_dot_product_cudnn_attention"] = _cudnn
        kernels["_scaled_dot_product_cudnn_attention_backward"] = _cudnn_backward
    return Paths(kernels, {"scaled_dot_product_attention": partial(_route, choose or partial(_choose, library))})
