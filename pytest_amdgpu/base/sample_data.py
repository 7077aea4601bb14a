"""Input data. Scripts carry these functions' source, so they need nothing but torch."""

import math

import torch


def uniform(shape: tuple[int, ...], low: float, high: float, dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Values from low to high. The last is the only extreme, so a kernel that drops its tail shows."""
    generator = torch.Generator().manual_seed(seed)
    if not dtype.is_floating_point:
        return torch.randint(int(low), int(high) + 1, shape, generator=generator).to(dtype)
    working = torch.promote_types(dtype, torch.float32)
    margin = (high - low) / 32
    values = torch.empty(shape, dtype=working).uniform_(low + margin, high - margin, generator=generator)
    values.view(-1)[-1:] = high if seed % 2 else low
    return values.to(dtype)


def lone(shape: tuple[int, ...], usual: int, last: int, dtype: torch.dtype) -> torch.Tensor:
    """Makes a tensor of one value, but for its last element."""
    values = torch.full(shape, usual, dtype=dtype)
    values.view(-1)[-1:] = last
    return values


def cycled(period: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Fills a shape by repeating the values of `period`."""
    count = math.prod(shape)
    return period.expand(count // len(period) + 1, -1).contiguous().view(-1)[:count].reshape(shape)


def weights(shape: tuple[int, ...], number: int) -> torch.Tensor:
    """An upstream gradient that is not uniform, and that every dtype holds exactly."""
    cycle = ((torch.arange(61.0) * 37 + 11 * number + 7) % 61 - 26.5) / 16
    return cycle.expand(math.prod(shape) // 61 + 1, -1).contiguous().view(-1)[: math.prod(shape)].reshape(shape)
