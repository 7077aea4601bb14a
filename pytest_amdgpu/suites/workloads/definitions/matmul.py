"""One large product."""

from functools import partial

import torch
from torch import nn

from pytest_amdgpu.suites.workloads.batches import Batch
from pytest_amdgpu.suites.workloads.workload import Request, Workload


def _rows(width: int, size: int, shrink: int, generator: torch.Generator) -> Batch:
    return torch.randn(size, width, generator=generator), torch.zeros(size)


def define(request: Request) -> Workload:
    """Returns the workload that multiplies two square matrices. It has no training."""
    side = request.size(1000, 128)
    return Workload(partial(nn.Linear, side, side, bias=False), partial(_rows, side), side)
