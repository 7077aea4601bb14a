"""Memory and speed over the steps that run with no op checked, however many those turn out to be."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.leak_origins import Origin, tensor_kind
from pytest_amdgpu.checks.leaks import (
    LEAK_THRESHOLDS,
    LEAST_HOST_STEPS,
    SCALAR_BYTES,
    STEADY_GROWTH,
    WINDOWS,
    Growth,
    Readings,
    live_tensors,
    read_counters,
    window_growth,
)
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.metrics import Metrics
from pytest_amdgpu.results.outcomes import Outcome

_LEAST_READINGS, _MOST_READINGS = 2 * WINDOWS, 4 * WINDOWS
_ON_HOST = ("host heap", "host")


@dataclass(frozen=True)
class _Reading:
    step: int
    counters: Readings
    scalars: int
    """Tensors of one element and no graph, as in a list of losses."""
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
        seconds = self._clock and (time.perf_counter() - self._clock) / (self._steps - self._readings[-1].step)
        counters, tensors = read_counters(self._backend), live_tensors()
        scalars = [tensor for tensor in tensors if _is_bookkeeping(tensor)]
        self._census = Counter(tensor_kind(tensor) for tensor in tensors if not _is_bookkeeping(tensor))
        self._first_census = self._first_census if self._readings else self._census
        counters["live tensors"] = (counters["live tensors"] or 0) - sum(x.element_size() for x in scalars)
        self._readings.append(_Reading(self._steps, counters, len(scalars), self._input_bytes, seconds))
        self.peak_bytes = max(self.peak_bytes, self._backend.peak_memory() or counters["device"] or 0)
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
        return len(self._readings) >= _LEAST_READINGS and bool(self._growing()) and not self._inputs_grow()

    def leaks(self, survivors: Iterable[tuple[str, str]], has_ended: bool) -> Outcome:
        """`survivors` has the kind and the line of each tensor that one early step made and that is still there."""
        if len(self._readings) < _LEAST_READINGS:
            more = "the program has to run longer" if has_ended else "raise --steps"
            detail = (
                f"Not checked: that takes {_LEAST_READINGS} steps after those that are checked op by op, so {more}."
            )
            return Outcome(status=None, detail=detail)
        rates = self._growing()
        if rates and self._inputs_grow():
            return Outcome(status=None, detail="Not checked: the model's inputs grow too, as a key-value cache does.")
        notes = []
        if rates and self._steps < LEAST_HOST_STEPS and rates.keys() <= set(_ON_HOST):
            rates, notes = {}, [f"Host memory grew, but it takes {LEAST_HOST_STEPS} steps to tell a leak from a cache."]
        piles = self._census - self._first_census
        origins = tuple(Origin(line, [kind], 1) for kind, line in dict.fromkeys(survivors) if piles[kind] > 1)
        growth = Growth([self._steps], {}, dict(rates), [], list(rates), piles, origins)
        outcome = growth.outcome()
        outcome.detail = outcome.detail or f"None, in {counted(self._steps, 'step')}."
        outcome.notes, outcome.metrics = notes, {"growth_per_step": rates}
        return outcome

    def _inputs_grow(self) -> bool:
        return min(self._window_growth(self._readings, [reading.input_bytes for reading in self._readings])) > 0

    def _growing(self) -> dict[str, float]:
        """The counters whose floor rises throughout, and no slower at the end, with their rates."""
        readings, growing = self._readings, {}
        scalars = max(self._window_growth(readings, [reading.scalars for reading in readings]))
        for name, threshold in LEAK_THRESHOLDS.items():
            sizes = [size for reading in readings if (size := reading.counters[name]) is not None]
            if len(sizes) == len(readings):
                rates = self._window_growth(readings, sizes)
                allowed = threshold + (0 if name == "live tensors" else SCALAR_BYTES * max(scalars, 0))
                if min(rates) > allowed and rates[-1] >= STEADY_GROWTH * min(rates[:-1]):
                    growing[name] = statistics.median(rates)
        return growing

    @staticmethod
    def _window_growth(readings: list[_Reading], sizes: list[int]) -> list[float]:
        return window_growth([reading.step for reading in readings], sizes)


def _is_bookkeeping(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 and tensor.grad_fn is None
