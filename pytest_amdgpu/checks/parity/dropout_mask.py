"""Finds which weights a fused attention kernel dropped, by running it again with the same random numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.numerics.compare import distance, norm
from pytest_amdgpu.numerics.host_call import HostCall
from pytest_amdgpu.numerics.policies import OP_TOLERANCES
from pytest_amdgpu.numerics.references.attention import swap_heads_in


def rewinder(device: torch.device) -> Callable[[], None]:
    """A function that puts the CPU's generator, and the device's, back to where they are now."""
    module: Any = getattr(torch, device.type, None)
    has_generator = hasattr(module, "get_rng_state") and hasattr(module, "set_rng_state")
    on_cpu, on_device = torch.get_rng_state(), module.get_rng_state(device) if has_generator else None

    def rewind() -> None:
        torch.set_rng_state(on_cpu)
        if has_generator:
            module.set_rng_state(on_device, device)

    return rewind


def kept_weights(on_device: HostCall, output: Tensor, rewind: Callable[[], None]) -> Tensor | None:
    """Recovers an attention call's dropout mask, or returns None if the kernel does not repeat itself.

    With rows of the identity as its values, attention returns its weights.
    """
    value = on_device["value"]
    if value.dim() != 4:
        return None
    batch, heads, keys, features = swap_heads_in(on_device, value).shape

    def again(value: Tensor) -> Tensor:
        rewind()
        result: Tensor = on_device.run(value=value)[0].cpu()
        return result

    restore = rewinder(value.device)
    try:
        if distance(again(value), first := output.cpu()) > OP_TOLERANCES[output.dtype] / 4 * norm(first):
            return None
        parts = []
        for start in range(0, keys, features):
            rows = torch.arange(keys, device="cpu").unsqueeze(1) == torch.arange(start, start + features, device="cpu")
            identity = swap_heads_in(on_device, rows.to(value.dtype).expand(batch, heads, keys, features))
            parts.append(swap_heads_in(on_device, again(identity.contiguous().to(value.device))) != 0)
        return torch.cat(parts, -1)[..., :keys]
    except RuntimeError:  # a kernel may refuse values that are laid out otherwise than its keys
        return None
    finally:
        restore()
