"""The data that several workloads share."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pytest_amdgpu.suites.workloads import datasets

Batch = tuple[Tensor, Tensor]
Data = Callable[[int, int, torch.Generator], Batch]
"""Makes a batch of a given size. The second argument, from 0 to 3, shortens the other axes that may vary."""


def patterned_images(channels: int, side: int, size: int, shrink: int, generator: torch.Generator) -> Batch:
    """Each class is a fixed pattern under noise, so a model that works can learn it in a few steps."""
    patterns = torch.randn(10, channels, 4, 4, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(10, (size,), generator=generator)
    noise = torch.randn(size, channels, side, side, generator=generator)
    return functional.interpolate(patterns, size=side)[labels] + noise / 2, labels


def real_images(real: datasets.Labelled, size: int, shrink: int, generator: torch.Generator) -> Batch:
    """Draws a batch from a data set, with its pixels scaled to between -1 and 1."""
    chosen = torch.randint(len(real[0]), (size,), generator=generator).numpy()
    return torch.tensor(real[0][chosen]) / 127.5 - 1, torch.tensor(real[1][chosen]).long()


def counting_tokens(vocabulary: int, length: int, size: int, shrink: int, generator: torch.Generator) -> Batch:
    """Counting, from a random start: the next token follows from this one."""
    counted = (torch.randint(vocabulary, (size, 1), generator=generator) + torch.arange(length - shrink + 1)) % 64
    return counted[:, :-1].contiguous(), counted[:, 1:].contiguous()
