"""Upstream gradients. Scripts carry these functions' source, so they need nothing but torch."""

from collections.abc import Callable

import torch

from pytest_amdgpu.base.sample_data import weights


def upstream_for(output: torch.Tensor, values: torch.Tensor, layout: str = "") -> torch.Tensor:
    """Puts an upstream gradient on an output's device, in its dtype and the given layout."""
    values = values.to(output.dtype)
    if layout == "expanded":  # what sum() and mean() send back
        return values.reshape(-1)[:1].sum().to(output.device).expand(output.shape)
    if layout == "transposed" and output.dim() > 1:
        return values.mT.contiguous().to(output.device).mT
    return values.to(output.device)


def through(
    quantities: Callable[[list[torch.Tensor]], dict[str, torch.Tensor]], outputs: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Returns the upstream gradients of a loss that is the same for every correct result."""
    host = [output.detach().cpu().requires_grad_(output.requires_grad) for output in outputs]
    terms = [value for value in quantities(host).values() if value.requires_grad]
    loss = torch.stack([(term * weights(term.shape, number)).sum() for number, term in enumerate(terms)]).sum()
    return list(torch.autograd.grad(loss, [output for output in host if output.requires_grad], materialize_grads=True))
