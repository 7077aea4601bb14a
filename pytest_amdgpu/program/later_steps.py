"""Memory and speed over the steps after a program's first ones, however many those turn out to be."""

import gc
import math
import statistics
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.leaks import (
    LEAST_HOST_STEPS,
    ON_HOST,
    WINDOWS,
    Origin,
    Reading,
    is_all_in_live_tensors,
    leak_outcome,
    leak_rates,
    steady_rates,
    take_reading,
    tensor_census,
    window_growth,
)
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.metrics import Metrics
from pytest_amdgpu.results.outcomes import Outcome

FIRST_STEPS = 3
"""They make an optimizer's state and warm caches up, so memory and speed are measured after them."""
_LEAST_READINGS, _MOST_READINGS = 2 * WINDOWS, 4 * WINDOWS


@dataclass(frozen=True)
class _Reading:
    memory: Reading
    input_bytes: int
    step_seconds: float | None


class LaterSteps:
    """Samples memory and time as the program's steps go by, to find leaks and to measure speed.

    It keeps a fixed number of readings, and so takes them ever further apart.
    """

    def __init__(self, backend: Backend, freezes: bool = True) -> None:
        self._backend = backend
        self._readings: list[_Reading] = []
        self._census: Counter[str] = Counter()
        self._first_census: Counter[str] = Counter()
        self._steps, self._stride = 0, 1
        self._clock: float | None = None
        self._input_bytes = 0
        self._peak_bytes = self._last_check = 0
        if freezes:
            gc.collect()
            gc.freeze()  # each reading walks every object that is not

    def note_inputs(self, inputs: object) -> None:
        if (self._steps + 1) % self._stride == 0:
            self._input_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(inputs))

    def step(self, has_checked: bool = False) -> bool:
        """`has_checked` says that calls were compared with the CPU in this step. Returns whether it took a reading."""
        self._steps += 1
        if has_checked:
            self._clock, self._last_check = None, self._steps
        if self._steps % self._stride:
            return False
        self._backend.synchronize()
        seconds = self._clock and (time.perf_counter() - self._clock) / (self._steps - self._memory[-1].step)
        memory = take_reading(self._backend, self._steps)
        self._census = tensor_census()
        self._first_census = self._first_census if self._readings else self._census
        self._readings.append(_Reading(memory, self._input_bytes, seconds))
        self._peak_bytes = max(self._peak_bytes, self._backend.peak_memory() or memory.counters["device"] or 0)
        if len(self._readings) == _MOST_READINGS:
            self._readings, self._stride = self._readings[1::2], 2 * self._stride
        self._clock = time.perf_counter()
        return True

    def speed(self, unit: str) -> Outcome:
        """From the later half, since a program compiles and warms its caches up at first."""
        timed = [reading.step_seconds for reading in self._readings if reading.step_seconds]
        if not (rounds := timed[len(timed) // 2 :]):
            return Outcome(status=None, detail="Not measured: too few steps without a new call.")
        seconds = statistics.median(rounds)
        metrics: Metrics = {"steps_per_second": 1 / seconds, "step_seconds": seconds, "round_seconds": rounds}
        rate = f"{1 / seconds:,.{0 if seconds < 0.01 else 2}f}"
        return Outcome(status=None, detail=f"{rate} {unit}s a second, with every call watched.", metrics=metrics)

    def memory(self) -> Outcome:
        if not (peak := max(self._peak_bytes, self._backend.peak_memory() or 0)):
            return Outcome(status=None, detail="Not measured: the backend has no counter.")
        size = f"{peak / 2**20:,.1f} MiB" if peak >= 2**20 else f"{math.ceil(peak / 2**10):,} KiB"
        return Outcome(status=None, detail=f"A peak of {size}.", metrics={"peak_bytes": peak})

    @property
    def is_growing(self) -> bool:
        return len(self._readings) >= _LEAST_READINGS and self._grows and not self._inputs_grow()

    def leaks(self, survivors: Iterable[tuple[str, str]], has_ended: bool, most_joined: int) -> Outcome:
        """`survivors` has the kind and the line of each tensor that one early step made and that is still there.

        `most_joined` is the length of the longest list that the program has made one tensor of.
        """
        if len(self._readings) < _LEAST_READINGS:
            more = "the program has to run longer" if has_ended else "raise --steps"
            return Outcome(
                status=None, detail=f"Not checked: that takes {_LEAST_READINGS + FIRST_STEPS} steps, so {more}."
            )
        if self._grows and self._inputs_grow():
            return Outcome(status=None, detail="Not checked: the model's inputs grow too, as a key-value cache does.")
        rates = leak_rates(self._memory)
        if most_joined >= self._steps and "live tensors" in rates and is_all_in_live_tensors(rates):
            return Outcome(status=None, detail="Not checked: it collects each step's results, and joins them later.")
        if rates and rates.keys() <= ON_HOST and self._last_check > self._steps / 2:
            detail = "None on the device. Host memory was not checked, since checking its new calls makes that grow."
            return Outcome(status="pass", detail=detail)
        too_early = f"Host memory grew, but it takes {LEAST_HOST_STEPS} steps to tell a leak from a cache."
        piles = self._census - self._first_census
        origins = [Origin(line, [kind], 1) for kind, line in dict.fromkeys(survivors) if piles[kind] > 1]
        outcome = leak_outcome(rates, self._steps, piles, origins)
        return replace(
            outcome,
            detail=outcome.detail or f"None, in {counted(self._steps, 'step')} after the first {FIRST_STEPS}.",
            notes=[too_early] if self._grows and not rates else [],
            metrics={"growth_per_step": rates},
        )

    @property
    def _memory(self) -> list[Reading]:
        return [reading.memory for reading in self._readings]

    @property
    def _grows(self) -> bool:
        return bool(steady_rates(self._memory))

    def _inputs_grow(self) -> bool:
        steps = [memory.step for memory in self._memory]
        return min(window_growth(steps, [reading.input_bytes for reading in self._readings])) > 0
