"""Times work on a device that runs it in the background."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pytest_amdgpu.backends.protocol import Backend

_LEAST_UNFINISHED_SECONDS = 0.005
_UNFINISHED_SHARE = 0.2


@dataclass(frozen=True)
class Timing:
    first_step_seconds: float
    step_seconds: list[float]
    """One figure for each round."""
    unfinished_share: float
    """The share of the work that was still to do after `synchronize()` had returned; 0 on a sound device."""

    @property
    def median(self) -> float:
        return statistics.median(self.step_seconds)


def read_back(result: object) -> None:
    if isinstance(result, torch.Tensor) and result.numel():
        result.detach()[(-1,) * result.dim()].cpu()


def _timed_round(backend: Backend, step: Callable[[], object], steps: int) -> tuple[float, float]:
    """The round's time, and how much of it came after synchronising. Only a result on the host proves an end."""
    start = time.perf_counter()
    for _ in range(steps):
        result = step()
    backend.synchronize()
    synchronized = time.perf_counter()
    read_back(result)
    end = time.perf_counter()
    read_back(result)
    return end - start, (end - synchronized) - (time.perf_counter() - end)


def time_steps(
    backend: Backend,
    step: Callable[[], object],
    rounds: int,
    round_seconds: float,
    alive: Callable[[], None] = lambda: None,
) -> Timing:
    """`step` should return a tensor that depends on all of its work."""
    backend.synchronize()
    first = _timed_round(backend, step, 1)[0]
    steps = 1
    while (warm := _timed_round(backend, step, steps)[0]) < round_seconds / 4:
        steps *= 2
    steps = math.ceil(steps * round_seconds / warm)
    measured = []
    for _ in range(rounds):
        alive()
        measured.append(_timed_round(backend, step, steps))
    # In every round, since one slow readback is just the scheduler.
    late = min(after / total if after > _LEAST_UNFINISHED_SECONDS else 0.0 for total, after in measured)
    return Timing(first, [total / steps for total, _ in measured], late if late > _UNFINISHED_SHARE else 0.0)
