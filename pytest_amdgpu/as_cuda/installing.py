"""Puts the whole mapping in place."""

from collections.abc import Callable

import torch

from pytest_amdgpu.as_cuda import identity, indices, placing, precision, refusals, rocm_build, runtime, seeds, streams
from pytest_amdgpu.as_cuda.mapping import Card, Mapping
from pytest_amdgpu.backends.protocol import Backend


def map_cuda(open_card: Callable[[], Card], backend: Backend | None = None) -> Mapping:
    """Makes `cuda` mean the device that `open_card` gives.

    `backend` need not be open. One that imitates a ROCm card shows that build from the start.
    """
    mapping = Mapping(open_card)
    for part in (refusals, placing, indices, precision, identity, runtime, seeds, streams):
        part.install(mapping)
    if torch.distributed.is_available():
        from pytest_amdgpu.as_cuda import distributed

        distributed.install(mapping)
    if backend and backend.target:
        rocm_build.install(mapping, backend.target, backend)
        backend.surround(mapping)
    return mapping
