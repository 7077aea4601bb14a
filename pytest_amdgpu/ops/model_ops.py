"""Calls that models make and that no single torch function stands for.

Scripts carry these functions' source, so they need nothing but torch.
"""

from typing import Any

import torch

Tensors = list[torch.Tensor]


def recurrent_layer(x: torch.Tensor, weights: Tensors, kind: str, **options: Any) -> Any:
    layer = getattr(torch.nn, kind)(x.shape[-1], weights[1].shape[1], device="meta", **options)
    named = dict(zip(dict(layer.named_parameters()), weights, strict=True))
    # A layer makes its own weights, so no kernel checks their shapes, and a library would read past their end.
    if any(named[name].shape != own.shape for name, own in layer.named_parameters()):
        raise ValueError("the weights do not fit the layer")
    return torch.func.functional_call(layer, named, (x,))


def attention_with(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    kernel: str,
) -> torch.Tensor:
    """Forces one of a GPU's attention kernels. Other devices have only their usual one."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    usual = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel([getattr(SDPBackend, kernel)] if query.is_cuda or kernel == "MATH" else usual):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, is_causal=is_causal, scale=scale
        )


def fused_adam(states: list[Tensors], steps: Tensors, *, kernel: str, **options: Any) -> None:
    """`states` holds the parameters, gradients, both averages and, for AMSGrad, the maxima."""
    maxima = states[4] if options["amsgrad"] else []
    getattr(torch, kernel)(*states[:4], maxima, [step.float() for step in steps], **options)


def unscale(grads: Tensors, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> torch.Tensor:
    found_inf = found_inf.float().clone()  # the kernel wants float32, whatever the gradients are
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, inverse_scale.float())
    return found_inf
