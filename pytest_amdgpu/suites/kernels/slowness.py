"""Measures what a device can do, and tells whether a call is far slower than that."""

import time
from collections.abc import Callable
from functools import partial

import torch

from pytest_amdgpu.checks.timing import time_steps
from pytest_amdgpu.numerics import limits
from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.suites.kernels import calls
from pytest_amdgpu.suites.kernels.floor import Speed
from pytest_amdgpu.suites.kernels.sizing import Work

_ROUND_SECONDS = 0.004
_LARGEST_SIDE = 8192
_SPIN_SECONDS = 0.1
_STREAMS = {1 << 20: 0.1, 1 << 23: 0.004, 1 << 26: 0.0}
"""Elements, each with the seconds below which a cache may have served them, so that the next is tried."""


def best_seconds(context: Context, call: Callable[[], object]) -> float:
    """Times a call over a few rounds, and returns the fastest."""
    return min(time_steps(context.backend, call, 5, _ROUND_SECONDS, context.alive).step_seconds)


def measure_speed(context: Context, dtype: str, memory_bytes: float) -> Speed:
    """Finds a device's arithmetic rate, in float32 and in `dtype`, and its memory bandwidth."""
    in_float32 = _flops(context, torch.float32, memory_bytes)
    own = in_float32 if dtype == "float32" else _flops(context, getattr(torch, dtype), memory_bytes)
    return Speed(in_float32, own, _bandwidth(context, memory_bytes))


def _flops(context: Context, dtype: torch.dtype, memory_bytes: float) -> float:
    side, best = 256, 0.0
    while True:
        x, weight = (calls.make_tensor(seed, dtype, (side, side)).to(context.backend.device) for seed in (0, 1))
        seconds = best_seconds(context, partial(calls.linear, x, weight))
        best = max(best, 2 * side**3 / seconds)
        side *= 2
        if seconds > _ROUND_SECONDS or side > _LARGEST_SIDE or 16 * side**2 > memory_bytes:
            return best


def _bandwidth(context: Context, memory_bytes: float) -> float:
    for elements, enough in _STREAMS.items():
        count = int(min(elements, memory_bytes / 24))
        one, other = (calls.make_tensor(seed, torch.float32, (count,)).to(context.backend.device) for seed in (0, 1))
        seconds = best_seconds(context, partial(torch.add, one, other))
        if seconds > enough:
            break
    return 12 * count / seconds


def slow_beyond(work: Work, speed: Speed) -> float:
    """Returns the seconds beyond which a call counts as slow.

    It goes by the float32 rate, since a kernel that leaves the matrix cores idle is still honest.
    """
    computing = limits.SLOW_COMPUTING * work.flops / speed.float32_flops
    moving = limits.SLOW_MOVING * (work.bytes_moved + work.scratch_bytes) / speed.bytes
    return max(computing, moving, limits.LEAST_SLOW_SECONDS)


def why_disturbed(context: Context, usual: Speed, memory_bytes: float) -> str:
    """Nothing, if this process has the machine and the device to itself just now."""
    start, used = time.perf_counter(), time.thread_time()
    while time.perf_counter() - start < _SPIN_SECONDS:
        pass
    if (time.thread_time() - used) * limits.DISTURBANCE < time.perf_counter() - start:
        return "the machine is busy"
    now = measure_speed(context, "float32", memory_bytes)
    if max(usual.float32_flops / now.float32_flops, usual.bytes / now.bytes) > limits.DISTURBANCE:
        return "the device is shared or throttled: it has lost over half of its speed since the suite began"
    return ""
