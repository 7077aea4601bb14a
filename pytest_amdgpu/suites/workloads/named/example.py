"""A model with one batch that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytest_amdgpu.base.errors import SetupError

BATCH_SIZE = 2


class Underivable(SetupError):
    """The model loads, and we can't tell what to give it."""


@dataclass
class Example:
    """What a loader returns: the model, the arguments to call it with, and notes for the report."""

    model: nn.Module
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_untrained: bool = False
    stays_in_float32: Sequence[str] | None = None
    """If its library loads it in half precision: the modules that it leaves out. Otherwise all is converted."""


def pictures(channels: int, *size: int) -> Tensor:
    """Smooth, with a little noise and about the spread of normalised photographs."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randn(BATCH_SIZE, channels, *[6] * len(size), generator=generator)
    smooth = functional.interpolate(coarse, size, mode=("linear", "bilinear", "trilinear")[len(size) - 1])
    return smooth + torch.randn(smooth.shape, generator=generator) / 4


def noise(*shape: int) -> Tensor:
    """Draws a batch of normal values with this shape for each sample, the same on every run."""
    return torch.randn(BATCH_SIZE, *shape, generator=torch.Generator().manual_seed(0))


def tokens(vocabulary: int, length: int = 16) -> Tensor:
    """Draws a batch of token ids. The first few ids are left out, since they tend to be special."""
    return torch.randint(
        min(4, vocabulary - 1), vocabulary, (BATCH_SIZE, length), generator=torch.Generator().manual_seed(0)
    )
