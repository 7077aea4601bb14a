"""An object detector's head."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytest_amdgpu.suites.workloads.batches import Batch
from pytest_amdgpu.suites.workloads.workload import Request, Workload


class DetectionHead(nn.Module):
    """Class logits and box sizes at each position of a two-level feature pyramid."""

    CLASSES = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lateral = nn.Conv2d(8, width, 1)
        self.tower = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.LeakyReLU(0.1))
        self.classes = nn.Conv2d(width, self.CLASSES, 3, padding=1)
        self.boxes = nn.Conv2d(width, 4, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        fine = self.lateral(features)
        coarse = functional.interpolate(functional.max_pool2d(fine, 2), size=fine.shape[2:], mode="bilinear")
        shared = self.tower(fine + coarse)
        return torch.cat([self.classes(shared), self.boxes(shared).clamp(max=4).exp()], 1).permute(0, 2, 3, 1)


def _features(side: int, size: int, shrink: int, generator: torch.Generator) -> Batch:
    features = torch.randn(size, 8, side - 2 * shrink, side, generator=generator)
    targets = torch.cat([(features[:, :4] > 1).float(), features[:, 4:].abs() + 0.5], 1)
    return features, targets.permute(0, 2, 3, 1).contiguous()


def _detection_loss(output: Tensor, targets: Tensor) -> Tensor:
    classes = functional.binary_cross_entropy_with_logits(output[..., :4], targets[..., :4])
    return classes + functional.smooth_l1_loss(output[..., 4:], targets[..., 4:])


def _best_detections(model: nn.Module, features: Tensor) -> Tensor:
    output = model(features)
    scores = output[..., :4].sigmoid().flatten(1).topk(16)[0]
    return torch.cat([scores, output[..., 4:].flatten(1)], 1)


def define(request: Request) -> Workload:
    """Returns the workload that trains the head on feature maps, and picks its best detections."""
    head, features = partial(DetectionHead, request.size(128, 8)), partial(_features, request.size(40, 10))
    return Workload(head, features, 4, request.gentle_sgd(), _detection_loss, _best_detections)
