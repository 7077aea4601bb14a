"""Tells memory that grows without end from a cache that levels off."""

import ctypes
import gc
import itertools
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import psutil
import torch
from torch.nn.parameter import is_lazy

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.callers import user_line
from pytest_amdgpu.checks.leak_origins import Origin, tensor_kind, trace_origins
from pytest_amdgpu.checks.steps import require_step
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome

LEAK_THRESHOLDS = {
    # Keeping `loss` leaks four bytes of tensor a step, with kilobytes of graph behind them, so any growth counts.
    "device": 0,
    "live tensors": 0,
    "host heap": 4096,
    # The process's own total moves by whole pages and arenas, but also sees what bypasses malloc.
    "host": 65536,
}
SCALAR_BYTES = 1024
"""In a whole program, what a kept loss without its graph may cost: a GPU's smallest block, and the tensor's objects."""
LEAST_HOST_STEPS = 80
"""A program's imports, logs and allocators take about this long to settle."""
STEADY_GROWTH = 0.85
"""Growth that falls below this share of the last round's is a cache filling up, and gets another round."""
WINDOWS = 4
LEAST_ROUNDS, MOST_ROUNDS = 3, 6
"""Growth has to go on for several rounds, each twice as long as the last, before it counts as a leak."""
_MOST_SAMPLES = 40
_MOST_TRACED_STEPS = 40
_MOST_NAMED = 3
_NO_TENSORS = "No tensor that Python can see piles up, so it is in other objects or in the backend."

Readings = dict[str, int | None]


@dataclass(frozen=True)
class Growth:
    steps: list[int]
    bytes: dict[str, list[int] | None]
    """None for a counter that can't be measured here."""
    growth_per_step: dict[str, float | None]
    levelled_off: list[str]
    leaking: list[str]
    new_tensors: Counter[str]
    """The kinds of tensor that piled up in the last round."""
    origins: tuple[Origin, ...] = ()

    def outcome(self) -> Outcome:
        notes = [f"{name} grew and then levelled off, as a cache does." for name in self.levelled_off]
        outcome = Outcome(status="pass", notes=notes)
        if self.leaking:
            outcome.fail(Cause.MEMORY_GROWS, self._describe(), "leak", f"Memory grows: {', '.join(self.leaking)}")
        return outcome

    def _describe(self) -> str:
        rates = ", ".join(f"{name} by {self.growth_per_step[name]:,.0f} bytes" for name in self.leaking)
        traced = {kind for origin in self.origins for kind in origin.kinds}
        untraced = [f"{count} more of {kind}" for kind, count in self.new_tensors.most_common() if kind not in traced]
        piles = [*map(str, self.origins[:_MOST_NAMED]), *untraced[:_MOST_NAMED]] or [_NO_TENSORS]
        return "\n".join([f"Memory grows with every step, for all of {self.steps[-1]} steps: {rates}.", *piles])


def window_growth(steps: Sequence[int], sizes: Sequence[int]) -> list[float]:
    """The growth per step from each window's minimum to the next one's. A minimum ignores passing peaks."""
    length = len(sizes) // WINDOWS
    starts = range(len(sizes) - WINDOWS * length, len(sizes), length)
    floors = [(steps[start], min(sizes[start : start + length])) for start in starts]
    return [(high - low) / (later - step) for (step, low), (later, high) in itertools.pairwise(floors)]


def measure_growth(
    backend: Backend,
    step: Callable[[], object],
    warmup: int,
    steps: int,
    cycle: int = 1,
    locate: Callable[[], str] = user_line,
) -> Growth:
    """`cycle` is the number of steps after which the shapes repeat. `locate` names the line that makes a tensor."""
    if warmup < 0 or steps < WINDOWS:
        raise ValueError(f"warmup has to be 0 or more, and steps {WINDOWS} or more; they are {warmup} and {steps}.")
    require_step(step)
    with _older_objects_hidden():
        for _ in range(warmup):
            step()
        growth = _watch_counters(backend, step, steps, cycle)
    if not growth.leaking:
        return growth
    return replace(growth, origins=trace_origins(step, min(steps, _MOST_TRACED_STEPS), cycle, locate))


@contextmanager
def _older_objects_hidden() -> Iterator[None]:
    """Each reading scans the heap, of which the imported libraries are nearly all."""
    if gc.get_freeze_count():
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _watch_counters(backend: Backend, step: Callable[[], object], steps: int, cycle: int) -> Growth:
    series, done = _Series(), 0
    suspects = list(LEAK_THRESHOLDS)
    levelled_off: list[str] = []
    for number in range(1, MOST_ROUNDS + 1):
        earlier = dict(series.rates)
        stride = cycle * -(-steps // (cycle * _MOST_SAMPLES))
        count = max(steps // stride, WINDOWS)
        tensors = _tensor_census()
        for _ in range(count):
            for _ in range(stride):
                step()
            done += stride
            series.record(done, read_counters(backend))
        growing = series.judge_round(count)
        if number > 1:
            levelled_off += [name for name in suspects if name not in growing]
        suspects = [name for name in suspects if name in growing]
        steady = any((series.rates[name] or 0) >= STEADY_GROWTH * (earlier.get(name) or 0) for name in suspects)
        if not suspects or (steady and number >= LEAST_ROUNDS):
            break
        steps *= 2
    new_tensors = _tensor_census() - tensors if suspects else Counter()
    return Growth(series.steps, series.bytes, series.rates, levelled_off, suspects, new_tensors)


class _Series:
    def __init__(self) -> None:
        self.steps: list[int] = []
        self.bytes: dict[str, list[int] | None] = {}
        self.rates: dict[str, float | None] = {}

    def record(self, done: int, readings: Readings) -> None:
        self.steps.append(done)
        for name, size in readings.items():
            sizes = self.bytes.setdefault(name, [])
            self.bytes[name] = None if sizes is None or size is None else [*sizes, size]

    def judge_round(self, count: int) -> list[str]:
        """Updates the rates from the last `count` readings, and returns the counters that grew."""
        growing = []
        for name, sizes in self.bytes.items():
            rates = window_growth(self.steps[-count:], sizes[-count:]) if sizes else []
            self.rates[name] = sorted(rates)[len(rates) // 2] if rates else None
            if rates and min(rates) > LEAK_THRESHOLDS[name]:
                growing.append(name)
        return growing


def read_counters(backend: Backend) -> Readings:
    gc.collect()
    backend.synchronize()
    device = backend.memory_allocated()
    live = sum(max(tensor.numel() * tensor.element_size(), 1) for tensor in live_tensors())
    host = psutil.Process().memory_info()
    # A counter that reads zero while the model is on the device does not count anything.
    return {
        "device": device or None,
        "live tensors": live,
        "host heap": _heap(),
        "host": getattr(host, "private", host.rss),
    }


def live_tensors() -> list[torch.Tensor]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor) and _has_values(found)]


def _has_values(tensor: torch.Tensor) -> bool:
    """Not so a lazy module's weights before its first call, nor the tensors that `torch.compile` traces with."""
    return not is_lazy(tensor) and not hasattr(tensor, "fake_mode")


def _tensor_census() -> Counter[str]:
    gc.collect()
    return Counter(map(tensor_kind, live_tensors()))


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
if _mallinfo:
    _mallinfo.restype = _MallocInfo


def _heap() -> int | None:
    """The bytes in use from glibc's malloc. Unlike the resident size, they show a leak into a fragmented heap."""
    if _mallinfo is None:
        return None
    info = _mallinfo()
    return int(info.uordblks + info.hblkhd)
