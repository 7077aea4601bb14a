"""Puts the whole mapping in place."""

from collections.abc import Callable

from pytest_amdgpu.as_cuda import placing, precision, refusals, runtime, seeds, streams
from pytest_amdgpu.as_cuda.mapping import Card, Mapping


def map_cuda(open_card: Callable[[], Card]) -> Mapping:
    mapping = Mapping(open_card)
    for part in (refusals, placing, precision, runtime, seeds, streams):
        part.install(mapping)
    return mapping
