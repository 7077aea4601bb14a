"""Times work on a device that runs it in the background."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.steps import require_step
from pytest_amdgpu.numerics.limits import LEAST_UNFINISHED_SECONDS, UNFINISHED_SHARE
from pytest_amdgpu.results.causes import Cause

Repeat = Callable[[Callable[[], None], int, int], object]
"""Calls a function in so many rounds of so many steps."""


@dataclass(frozen=True)
class Timing:
    """The measured times of a step, and whether the device's `synchronize()` could be trusted."""

    first_step_seconds: float
    step_seconds: list[float]
    """One figure for each round."""
    unfinished_share: float
    """The share of the work that was still to do after `synchronize()` had returned; 0 on a sound device."""

    @property
    def median(self) -> float:
        return statistics.median(self.step_seconds)

    @property
    def early_return(self) -> str:
        """What to say about a `synchronize()` that does not wait, or else nothing."""
        if not self.unfinished_share:
            return ""
        return (
            f"{Cause.SYNCHRONIZE_RETURNS_EARLY.value}: {self.unfinished_share:.0%} of the time was still to come. "
            "These figures include it, since each round ends by reading a result back."
        )


def _read_back(result: object) -> None:
    if isinstance(result, torch.Tensor) and result.numel():
        result.detach()[(-1,) * result.dim()].cpu()


class _Rounds:
    """Is driven a step at a time, so that pytest-benchmark can count the steps of the same rounds."""

    def __init__(self, backend: Backend, step: Callable[[], object], steps: int, alive: Callable[[], None]) -> None:
        self._backend, self._step, self._steps, self._alive = backend, step, steps, alive
        self._done, self._start = 0, 0.0
        self.times: list[tuple[float, float]] = []
        """Each round's time, and how much of it came after synchronising."""

    def advance(self) -> None:
        if not self._done:
            self._alive()
            self._start = time.perf_counter()
        result = self._step()
        self._done = (self._done + 1) % self._steps
        if not self._done:
            self._finish(result)

    def _finish(self, result: object) -> None:
        """Only a result on the host proves an end."""
        self._backend.synchronize()
        synchronized = time.perf_counter()
        _read_back(result)
        end = time.perf_counter()
        _read_back(result)
        self.times.append((end - self._start, (end - synchronized) - (time.perf_counter() - end)))


def repeat_plainly(advance: Callable[[], None], rounds: int, steps: int) -> None:
    """Runs the timed rounds in a plain loop, where pytest-benchmark does not drive them."""
    for _ in range(rounds * steps):
        advance()


def time_steps(
    backend: Backend,
    step: Callable[[], object],
    rounds: int,
    round_seconds: float,
    alive: Callable[[], None] = lambda: None,
    repeat: Repeat = repeat_plainly,
) -> Timing:
    """Measures how long a step takes on the device, over several rounds.

    `step` should return a tensor that depends on all of its work. `repeat` runs the rounds that count.
    """
    require_step(step)

    def trial(steps: int) -> float:
        one = _Rounds(backend, step, steps, alive)
        repeat_plainly(one.advance, 1, steps)
        return one.times[0][0]

    backend.synchronize()
    first = trial(1)  # kernels are compiled, and memory is pooled, on first use
    steps = 1
    while (warm := trial(steps)) < round_seconds / 4:
        steps *= 2
    steps = math.ceil(steps * round_seconds / warm)
    counted = _Rounds(backend, step, steps, alive)
    repeat(counted.advance, rounds, steps)
    backend.synchronize()  # pytest-benchmark takes one step more
    times = counted.times[:rounds]
    # In every round, since one slow readback is just the scheduler.
    late = min(after / total if after > LEAST_UNFINISHED_SECONDS else 0.0 for total, after in times)
    return Timing(first, [total / steps for total, _ in times], late if late > UNFINISHED_SHARE else 0.0)
