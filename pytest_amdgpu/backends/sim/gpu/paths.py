"""What a GPU does otherwise than the CPU, by aten name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Paths:
    """A set of kernels, routes and autocast rules that the simulated device can take on."""

    kernels: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """They see host tensors, and planted faults apply to them."""
    routes: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """They see device tensors, above autograd, and choose a kernel. None leaves the choice to torch."""
    casts: dict[str, torch.dtype | None] = field(default_factory=dict)
    """Autocast's policies. None stands for its half precision."""

    def __or__(self, other: Paths) -> Paths:
        return Paths(self.kernels | other.kernels, self.routes | other.routes, self.casts | other.casts)


def wide(value: Any) -> Any:
    """Converts a half-precision tensor to float32, in which a GPU accumulates."""
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALVES else value


def draw_seed() -> torch.Tensor:
    """Takes a seed for a kernel's dropout from the CPU's generator."""
    return torch.randint(1 << 62, (), device="cpu")


def dropout_factors(shape: torch.Size, probability: float, seed: int) -> torch.Tensor:
    """Makes the scaled dropout mask for a seed, which is the same in forward and backward."""
    draws = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    return torch.where(draws < probability, 0.0, 1 / (1 - probability) if probability < 1 else 0.0)
