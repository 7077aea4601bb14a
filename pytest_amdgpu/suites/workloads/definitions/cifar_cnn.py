"""A small convolutional classifier."""

from functools import partial

import torch
from torch import nn

from pytest_amdgpu.suites.workloads.workload import Request, Workload


def cifar_cnn(width: int) -> nn.Module:
    """Builds a classifier of 32-pixel images, with two convolutional stages."""

    def stage(channels_in: int, channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels_in, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(3, width), *stage(width, 2 * width), nn.Flatten(), nn.Linear(2 * width * 64, 10))


def define(request: Request) -> Workload:
    """Returns the workload that trains the classifier with Adam."""
    model, adam = partial(cifar_cnn, request.size(32, 4)), partial(torch.optim.Adam, lr=1e-3)
    return Workload(model, request.images("cifar", 3, 32), request.size(64, 8), adam)
