"""A vision transformer."""

from functools import partial

import torch
from torch import Tensor, nn

from pytest_amdgpu.suites.workloads.batches import patterned_images
from pytest_amdgpu.suites.workloads.definitions.transformer_block import Block
from pytest_amdgpu.suites.workloads.workload import Request, Workload


class VisionTransformer(nn.Module):
    def __init__(self, width: int, layers: int, side: int, patch: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.class_token = nn.Parameter(torch.randn(1, 1, width) / 50)
        self.positions = nn.Parameter(torch.randn(1, (side // patch) ** 2 + 1, width) / 50)
        self.blocks = nn.Sequential(*(Block(width, 4) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(images.shape[0], -1, -1), patches], 1)
        logits: Tensor = self.head(self.blocks(tokens + self.positions)[:, 0])
        return logits


def define(request: Request) -> Workload:
    """Returns the workload that trains the transformer on patterned images."""
    side = request.size(224, 16)
    model = partial(VisionTransformer, request.size(192, 16), request.size(6, 1), side, request.size(16, 4))
    return Workload(model, partial(patterned_images, 3, side), request.size(16, 8), request.adamw())
