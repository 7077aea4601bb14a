"""Memory and speed over the steps that run with no op checked, however many those turn out to be."""

import gc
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
    WINDOWS,
    Origin,
    Reading,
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

_LEAST_READINGS, _MOST_READINGS = 2 * WINDOWS, 4 * WINDOWS


@dataclass(frozen=True)
class _Reading:
    memory: Reading
    input_bytes: int
    step_seconds: float | None


class LaterSteps:
    """It keeps a fixed number of readings, and so takes them ever further apart."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._readings: list[_Reading] = []
        self._census: Counter[str] = Counter()
        self._first_census: Counter[str] = Counter()
        self._steps, self._stride = 0, 1
        self._clock: float | None = None
        self._input_bytes = 0
        self.peak_bytes = 0
        gc.collect()
        gc.freeze()  # each reading walks every object that is not

    def note_inputs(self, inputs: object) -> None:
        if (self._steps + 1) % self._stride == 0:
            self._input_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(inputs))

    def spoil_timing(self) -> None:
        self._clock = None

    def step(self) -> bool:
        """Returns whether it took a reading."""
        self._steps += 1
        if self._steps % self._stride:
            return False
        self._backend.synchronize()
        seconds = self._clock and (time.perf_counter() - self._clock) / (self._steps - self._memory[-1].step)
        memory = take_reading(self._backend, self._steps)
        self._census = tensor_census()
        self._first_census = self._first_census if self._readings else self._census
        self._readings.append(_Reading(memory, self._input_bytes, seconds))
        self.peak_bytes = max(self.peak_bytes, self._backend.peak_memory() or memory.counters["device"] or 0)
        if len(self._readings) == _MOST_READINGS:
            self._readings, self._stride = self._readings[1::2], 2 * self._stride
        self._clock = time.perf_counter()
        return True

    def speed(self, unit: str) -> Outcome:
        """From the later half, since a program compiles and warms its caches up at first."""
        timed = [reading.step_seconds for reading in self._readings if reading.step_seconds]
        if not (rounds := timed[len(timed) // 2 :]):
            return Outcome(status=None, detail="Not measured: too few steps.")
        seconds = statistics.median(rounds)
        metrics: Metrics = {"steps_per_second": 1 / seconds, "step_seconds": seconds, "round_seconds": rounds}
        return Outcome(
            status=None, detail=f"{1 / seconds:,.{0 if seconds < 0.01 else 2}f} {unit}s a second.", metrics=metrics
        )

    @property
    def is_growing(self) -> bool:
        return len(self._readings) >= _LEAST_READINGS and self._grows and not self._inputs_grow()

    def leaks(self, survivors: Iterable[tuple[str, str]], has_ended: bool) -> Outcome:
        """`survivors` has the kind and the line of each tensor that one early step made and that is still there."""
        if len(self._readings) < _LEAST_READINGS:
            more = "the program has to run longer" if has_ended else "raise --steps"
            detail = (
                f"Not checked: that takes {_LEAST_READINGS} steps after those that are checked op by op, so {more}."
            )
            return Outcome(status=None, detail=detail)
        if self._grows and self._inputs_grow():
            return Outcome(status=None, detail="Not checked: the model's inputs grow too, as a key-value cache does.")
        rates = leak_rates(self._memory)
        too_early = f"Host memory grew, but it takes {LEAST_HOST_STEPS} steps to tell a leak from a cache."
        piles = self._census - self._first_census
        origins = [Origin(line, [kind], 1) for kind, line in dict.fromkeys(survivors) if piles[kind] > 1]
        outcome = leak_outcome(rates, self._steps, piles, origins)
        return replace(
            outcome,
            detail=outcome.detail or f"None, in {counted(self._steps, 'step')}.",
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
