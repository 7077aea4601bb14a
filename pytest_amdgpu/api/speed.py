"""Times a step, with the device's queued work included."""

import math
import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.timing import read_back

_ROUNDS, _ROUND_SECONDS = 9, 0.1


@dataclass(frozen=True)
class Throughput:
    items_per_second: float
    step_seconds: float
    """The median of the rounds."""
    round_seconds: list[float]
    """The time of one step, in each round."""


def time_step(backend: Backend, step: Callable[[], object], items: float, fixture: Any) -> Throughput:
    """`fixture` is pytest-benchmark's, if there is one to use."""

    def finished_step() -> None:
        result = step()
        backend.synchronize()
        read_back(result)

    finished_step()  # kernels are compiled, and memory is pooled, on first use
    steps = math.ceil(_ROUND_SECONDS / timeit.timeit(finished_step, number=1))
    if fixture:
        fixture.pedantic(finished_step, rounds=_ROUNDS, iterations=steps)
        rounds = list(fixture.stats.stats.data)
    else:
        rounds = [seconds / steps for seconds in timeit.repeat(finished_step, repeat=_ROUNDS, number=steps)]
    median = statistics.median(rounds)
    return Throughput(items / median, median, rounds)
