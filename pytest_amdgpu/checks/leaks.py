"""Tells memory that grows without end from a cache that levels off."""

import ctypes
import gc
import itertools
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import psutil
import torch

from pytest_amdgpu.backends.protocol import Backend

WINDOWS = 4
LEAST_ROUNDS, MOST_ROUNDS = 3, 6
"""Growth has to go on for several rounds, each twice as long as the last, before it counts as a leak."""
_STEADY = 0.85
"""Growth that falls below this share of the last round's is a cache filling up, and gets another round."""
THRESHOLDS = {
    # Keeping `loss` leaks four bytes of tensor a step, with kilobytes of graph behind them, so any growth counts.
    "device": 0,
    "live tensors": 0,
    "host heap": 4096,
    # The process's own total moves by whole pages and arenas, but also sees what bypasses malloc.
    "host": 65536,
}
_MOST_SAMPLES = 40

Readings = dict[str, int | None]


@dataclass
class Growth:
    steps: list[int] = field(default_factory=list)
    bytes: dict[str, list[int] | None] = field(default_factory=dict)
    """None for a counter that can't be measured here."""
    growth_per_step: dict[str, float | None] = field(default_factory=dict)
    leaking: list[str] = field(default_factory=list)
    levelled_off: list[str] = field(default_factory=list)
    new_tensors: Counter[str] = field(default_factory=Counter)
    """The kinds of tensor that piled up in the last round."""

    def describe(self) -> str:
        rates = ", ".join(f"{name} by {self.growth_per_step[name]:,.0f} bytes" for name in self.leaking)
        piles = "".join(f"\n{count} more of {kind}" for kind, count in self.new_tensors.most_common(3))
        return f"Memory grows with every step, for all of {self.steps[-1]} steps: {rates}.{piles}"


def window_growth(steps: Sequence[int], sizes: Sequence[int]) -> list[float]:
    """The growth per step from each window's minimum to the next one's. A minimum ignores passing peaks."""
    length = len(sizes) // WINDOWS
    starts = range(len(sizes) - WINDOWS * length, len(sizes), length)
    floors = [(steps[start], min(sizes[start : start + length])) for start in starts]
    return [(high - low) / (later - step) for (step, low), (later, high) in itertools.pairwise(floors)]


def measure_growth(backend: Backend, step: Callable[[], object], warmup: int, steps: int, cycle: int = 1) -> Growth:
    """`cycle` is the number of steps after which the shapes repeat."""
    for _ in range(warmup):
        step()
    growth, done = Growth(), 0
    suspects = list(THRESHOLDS)
    for number in range(1, MOST_ROUNDS + 1):
        earlier = dict(growth.growth_per_step)
        stride = cycle * -(-steps // (cycle * _MOST_SAMPLES))
        count = max(steps // stride, WINDOWS)
        tensors = _tensor_census()
        for _ in range(count):
            for _ in range(stride):
                step()
            done += stride
            _record(growth, done, read_counters(backend))
        growing = _judge_round(growth, count)
        growth.levelled_off += [name for name in suspects if name not in growing and done > count * stride]
        suspects = [name for name in suspects if name in growing]
        if not suspects:
            return growth
        growth.new_tensors = _tensor_census() - tensors
        steady = any((growth.growth_per_step[name] or 0) >= _STEADY * (earlier.get(name) or 0) for name in suspects)
        if steady and number >= LEAST_ROUNDS:
            break
        steps *= 2
    growth.leaking = suspects
    return growth


def _record(growth: Growth, done: int, readings: Readings) -> None:
    growth.steps.append(done)
    for name, size in readings.items():
        series = growth.bytes.setdefault(name, [])
        growth.bytes[name] = None if series is None or size is None else [*series, size]


def _judge_round(growth: Growth, count: int) -> list[str]:
    growing = []
    for name, series in growth.bytes.items():
        rates = window_growth(growth.steps[-count:], series[-count:]) if series else []
        growth.growth_per_step[name] = sorted(rates)[len(rates) // 2] if rates else None
        if rates and min(rates) > THRESHOLDS[name]:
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
        return [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]


def tensor_kind(tensor: torch.Tensor) -> str:
    graph = " with grad_fn" if tensor.grad_fn else ""
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}{graph}"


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
