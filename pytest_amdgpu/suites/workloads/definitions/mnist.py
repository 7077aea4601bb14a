"""A classifier with one hidden layer."""

from functools import partial

import torch
from torch import nn

from pytest_amdgpu.suites.workloads.workload import Request, Workload


def mnist_classifier() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def define(request: Request) -> Workload:
    """Returns the workload that trains the classifier on digits with SGD."""
    sgd = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    return Workload(mnist_classifier, request.images("mnist", 1, 28), request.size(64, 16), sgd)
