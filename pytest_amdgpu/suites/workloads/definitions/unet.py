"""A diffusion model's denoiser."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytest_amdgpu.suites.workloads.batches import Batch
from pytest_amdgpu.suites.workloads.workload import Request, Workload


class UNetBlock(nn.Module):
    """One level of a diffusion UNet: time embedding, GroupNorm, attention, upsampling and a skip connection."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, -3, width // 2))
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.enter = nn.Conv2d(4, width, 3, padding=1)
        self.down = nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, 2, 1))
        self.norm = nn.GroupNorm(4, width)
        self.qkv = nn.Conv2d(width, 3 * width, 1)
        self.leave = nn.Sequential(nn.GroupNorm(4, 2 * width), nn.SiLU(), nn.Conv2d(2 * width, 4, 3, padding=1))

    def forward(self, latents: Tensor) -> Tensor:
        angles = latents.mean((1, 2, 3))[:, None] * self.frequencies
        skip = self.enter(latents) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[:, :, None, None]
        low = self.down(skip)
        query, key, value = self.qkv(self.norm(low)).flatten(2).transpose(1, 2).unsqueeze(1).chunk(3, -1)
        attended = functional.scaled_dot_product_attention(query, key, value)
        low = low + attended.squeeze(1).transpose(1, 2).reshape(low.shape)
        output: Tensor = self.leave(torch.cat([functional.interpolate(low, scale_factor=2.0), skip], 1))
        return output


def _noisy_latents(side: int, size: int, shrink: int, generator: torch.Generator) -> Batch:
    noise = torch.randn(size, 4, side - 2 * shrink, side, generator=generator)
    return noise + torch.randn(size, 4, 1, 1, generator=generator) / 4, noise


def define(request: Request) -> Workload:
    """Returns the workload that trains the denoiser on noisy latents."""
    latents = partial(_noisy_latents, request.size(32, 10))
    return Workload(partial(UNetBlock, request.size(128, 8)), latents, 4, request.adamw(), functional.mse_loss)
