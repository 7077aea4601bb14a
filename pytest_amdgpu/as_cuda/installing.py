"""Puts the whole mapping in place."""

from collections.abc import Callable

import torch

from pytest_amdgpu.as_cuda import identity, indices, placing, precision, refusals, runtime, seeds, streams
from pytest_amdgpu.as_cuda.mapping import Card, Mapping


def map_cuda(open_card: Callable[[], Card]) -> Mapping:
    mapping = Mapping(open_card)
    for part in (refusals, placing, indices, precision, identity, runtime, seeds, streams):
        part.install(mapping)
    if torch.distributed.is_available():
        from pytest_amdgpu.as_cuda import distributed

        distributed.install(mapping)
    return mapping
