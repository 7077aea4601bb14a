"""Tells memory that grows without end from a cache that levels off, and from a program's own data.

`take_reading` and `leak_rates` are the whole rule. `measure_growth` applies it to a step that it can repeat, and
`program/later_steps.py` to the steps of a running program.
"""

import gc
import itertools
import statistics
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import psutil
import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base import heap
from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.checks.callers import user_line
from pytest_amdgpu.checks.steps import require_step
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure

_THRESHOLDS = {
    # Keeping `loss` leaks four bytes of tensor a step, with kilobytes of graph behind them, so any growth counts.
    "device": 0,
    "live tensors": 0,
    "host heap": 4096,
    # The process's own total moves by whole pages and arenas, but also sees what bypasses malloc.
    "host": 65536,
}
"""In bytes a step."""
ON_HOST = {"host heap", "host"}
_SCALAR_BYTES = 1024
"""What a kept loss without its graph may cost: a GPU's smallest block, and the tensor's objects."""
_MOST_TOKEN_BYTES, _MOST_HISTORY_BYTES = 4096, 8
"""What a program's own tensors may grow by in a step: a token and its mask for 256 sequences, and one float."""
_BLOCK_MARGIN = 2
"""A device's counter moves by whole blocks, so in one window it may outrun the tensors that it counts."""
LEAST_HOST_STEPS = 80
"""A program's imports, logs and allocators take about this long to settle."""
_STEADY_GROWTH = 0.85
"""Growth that falls below this share of its earlier rate is a cache filling up."""
WINDOWS = 4
LEAST_ROUNDS, MOST_ROUNDS = 3, 6
"""A step is repeated for several rounds, each twice as long as the last, before its growth counts as a leak."""
_MOST_SAMPLES = 40
_MOST_TRACED_STEPS = 40
_MOST_NAMED = 3
_NO_TENSORS = "No tensor that Python can see piles up, so it is in other objects or in the backend."


@dataclass(frozen=True)
class Reading:
    """The memory in use after a step."""

    step: int
    counters: dict[str, int | None]
    """In bytes. None for one that can't be measured here."""
    scalars: int
    """How many tensors have one element and no graph, as in a list of losses. The rest leaves those out."""
    tensors: int
    integer_bytes: int


def take_reading(backend: Backend, step: int) -> Reading:
    """Measures the device's and the host's memory, and the live tensors, after a garbage collection."""
    gc.collect()
    backend.synchronize()
    device = backend.memory_allocated()
    live = _live_tensors()
    tensors = [tensor for tensor in live if not _is_scalar(tensor)]
    scalars, count, live_bytes = len(live) - len(tensors), len(tensors), sum(map(_bytes, tensors))
    integer_bytes = sum(_bytes(x) for x in tensors if not (x.is_floating_point() or x.is_complex()))
    host = psutil.Process().memory_info()
    counters = {
        "device": device or None,  # one that reads zero while the model is on the device does not count anything
        "live tensors": live_bytes,
        "host heap": heap.bytes_in_use(),
        "host": getattr(host, "private", host.rss),
    }
    return Reading(step, counters, scalars, count, integer_bytes)


def leak_rates(readings: Sequence[Reading]) -> dict[str, float]:
    """The counters that leak, with their bytes a step: they grow throughout, and no slower at the end."""
    rates = steady_rates(readings)
    return {} if readings[-1].step < LEAST_HOST_STEPS and rates.keys() <= ON_HOST else rates


def is_all_in_live_tensors(rates: dict[str, float]) -> bool:
    """Whether the device grows by no more than the tensors that the program holds, and so by no graph or buffer."""
    return rates.get("device", 0) <= _BLOCK_MARGIN * rates["live tensors"] + _SCALAR_BYTES


def steady_rates(readings: Sequence[Reading]) -> dict[str, float]:
    """The same, even where it is too early to judge host memory."""
    return {
        name: statistics.median(rates)
        for name, rates in _unexplained_growth(readings).items()
        if rates[-1] >= _STEADY_GROWTH * min(rates[:-1])
    }


def _unexplained_growth(readings: Sequence[Reading]) -> dict[str, list[float]]:
    """The counters that rise in every window by more than the program's own data explains, with their rates."""
    steps, growth = [reading.step for reading in readings], _counter_growth(readings)
    scalars = max(0, *window_growth(steps, [reading.scalars for reading in readings]))
    data = _data_growth(readings, growth["live tensors"])
    for_all = _BLOCK_MARGIN * data + _SCALAR_BYTES * scalars
    return {
        name: rates
        for name, rates in growth.items()
        if min(rates) > _THRESHOLDS[name] + (data if name == "live tensors" else for_all)
    }


def _data_growth(readings: Sequence[Reading], live: list[float]) -> float:
    """The bytes a step by which tensors grow as generated text does: they get no more, only a little longer."""
    steps = [reading.step for reading in readings]
    if min(window_growth(steps, [reading.tensors for reading in readings])) > 0:
        return 0
    integers = max(0, *window_growth(steps, [reading.integer_bytes for reading in readings]))
    return min(max(0, *live), min(integers, _MOST_TOKEN_BYTES) + _MOST_HISTORY_BYTES)


def _counter_growth(readings: Sequence[Reading]) -> dict[str, list[float]]:
    steps = [reading.step for reading in readings]
    return {name: window_growth(steps, sizes) for name, sizes in _series(readings).items() if sizes}


def _series(readings: Sequence[Reading]) -> dict[str, list[int] | None]:
    series = {name: [size for x in readings if (size := x.counters[name]) is not None] for name in _THRESHOLDS}
    return {name: sizes if len(sizes) == len(readings) else None for name, sizes in series.items()}


def window_growth(steps: Sequence[int], sizes: Sequence[int]) -> list[float]:
    """The growth per step from each window's minimum to the next one's. A minimum ignores passing peaks."""
    length = len(sizes) // WINDOWS
    starts = range(len(sizes) - WINDOWS * length, len(sizes), length)
    floors = [(steps[start], min(sizes[start : start + length])) for start in starts]
    return [(high - low) / (later - step) for (step, low), (later, high) in itertools.pairwise(floors)]


@dataclass(frozen=True)
class Origin:
    """Where tensors that pile up were made."""

    line: str
    kinds: list[str]
    """One for each tensor that was made there and kept."""
    steps: int

    def __str__(self) -> str:
        if self.steps == 1:
            return f"Each step keeps a {self.kinds[-1]}, made at {self.line}"
        return f"{len(self.kinds)} more tensors in {self.steps} steps, such as {self.kinds[-1]}, made at {self.line}"


def leak_outcome(rates: dict[str, float], steps: int, piles: Counter[str], origins: Sequence[Origin]) -> Outcome:
    """Passes if no memory grows, and otherwise says how fast it does and which tensors pile up.

    `rates` are from `leak_rates`, and `piles` is the difference of two calls of `tensor_census`.
    """
    if not rates:
        return Outcome(status="pass")
    counters = ", ".join(f"{name} by {rate:,.0f} bytes" for name, rate in rates.items())
    traced = {kind for origin in origins for kind in origin.kinds}
    untraced = [f"{count} more of {kind}" for kind, count in piles.most_common() if kind not in traced]
    where = [*map(str, origins[:_MOST_NAMED]), *untraced[:_MOST_NAMED]] or [_NO_TENSORS]
    detail = "\n".join([f"Memory grows with every step, for all of {steps} steps: {counters}.", *where])
    return failure(Cause.MEMORY_GROWS, detail, "leak", f"Memory grows: {', '.join(rates)}")


@dataclass(frozen=True)
class Growth:
    """What came of repeating a step."""

    steps: list[int]
    bytes: dict[str, list[int] | None]
    """None for a counter that can't be measured here."""
    growth_per_step: dict[str, float | None]
    levelled_off: list[str]
    leaking: dict[str, float]
    new_tensors: Counter[str]
    """The kinds of tensor that piled up in the last round."""
    origins: tuple[Origin, ...] = ()

    def outcome(self) -> Outcome:
        notes = [f"{name} grew and then levelled off, as a cache does." for name in self.levelled_off]
        outcome = leak_outcome(self.leaking, self.steps[-1], self.new_tensors, self.origins)
        return msgspec.structs.replace(outcome, notes=notes)


def measure_growth(
    backend: Backend,
    step: Callable[[], object],
    warmup: int,
    steps: int,
    cycle: int = 1,
    locate: Callable[[], str] = user_line,
) -> Growth:
    """Repeats `step`, and finds out whether memory keeps growing.

    `cycle` is the number of steps after which the shapes repeat. `locate` names the line that makes a tensor.
    """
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
    """Repeats the step until its growth has ended, or has gone on steadily for long enough."""
    readings: list[Reading] = []
    suspects, done = list(_THRESHOLDS), 0
    levelled_off: list[str] = []
    rates: dict[str, float] = {}
    for number in range(1, MOST_ROUNDS + 1):
        stride = cycle * -(-steps // (cycle * _MOST_SAMPLES))
        count = max(steps // stride, WINDOWS)
        tensors = tensor_census()
        for _ in range(count):
            for _ in range(stride):
                step()
            done += stride
            readings.append(take_reading(backend, done))
        this_round, earlier = readings[-count:], rates
        rates = {name: statistics.median(windows) for name, windows in _counter_growth(this_round).items()}
        growing = _unexplained_growth(this_round)
        if number > 1:
            levelled_off += [name for name in suspects if name not in growing]
        suspects = [name for name in suspects if name in growing]
        leaking = {name: rate for name, rate in leak_rates(this_round).items() if name in suspects}
        has_kept_up = any(rate >= _STEADY_GROWTH * earlier.get(name, 0) for name, rate in leaking.items())
        if not suspects or (has_kept_up and number >= LEAST_ROUNDS):
            break
        steps *= 2
    new_tensors = tensor_census() - tensors if leaking else Counter()
    per_step = {name: rates.get(name) for name in _THRESHOLDS}
    return Growth([x.step for x in readings], _series(readings), per_step, levelled_off, leaking, new_tensors)


def tensor_census() -> Counter[str]:
    """How many tensors there are of each kind, but for scalars without a graph."""
    gc.collect()
    return Counter(tensor_kind(tensor) for tensor in _live_tensors() if not _is_scalar(tensor))


def _is_scalar(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 and tensor.grad_fn is None


def _bytes(tensor: torch.Tensor) -> int:
    return max(tensor.numel() * tensor.element_size(), 1)


def _live_tensors() -> list[torch.Tensor]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor) and _has_values(found)]


def _has_values(tensor: torch.Tensor) -> bool:
    """Not so a lazy module's weights before its first call, nor the tensors that `torch.compile` traces with."""
    if is_lazy(tensor) or hasattr(tensor, "fake_mode"):
        return False
    try:
        return tensor.element_size() > 0
    except RuntimeError:  # some of DirectML's kernels leave an undefined tensor behind
        return False


def tensor_kind(tensor: torch.Tensor) -> str:
    """Describes a tensor by its dtype, shape and device, so that leaked ones can be counted by kind."""
    graph = " with grad_fn" if tensor.grad_fn else ""
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}{graph}"


class _Births(TorchFunctionMode):
    def __init__(self, locate: Callable[[], str]) -> None:
        super().__init__()
        self._locate = locate
        self.tensors: list[tuple[weakref.ref[torch.Tensor], str]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") != "__get__":  # `.grad` and the like hand out tensors that were there before
            given = {id(value) for value in leaves((args, kwargs))}
            made = [x for x in leaves(result) if isinstance(x, torch.Tensor) and id(x) not in given]
            self.tensors += [(weakref.ref(tensor), self._locate()) for tensor in made]
        return result


def trace_origins(step: Callable[[], object], steps: int, cycle: int, locate: Callable[[], str]) -> tuple[Origin, ...]:
    """The line that keeps the most comes first."""
    births = _Births(locate)
    with births:
        for _ in range(steps):
            step()
    for _ in range(2 * cycle):  # which replace what is kept for one step only
        step()
    gc.collect()
    kinds: dict[str, list[str]] = defaultdict(list)
    for reference, line in births.tensors:
        if (tensor := reference()) is not None and not is_lazy(tensor):
            kinds[line].append(tensor_kind(tensor))
    return tuple(Origin(line, kinds[line], steps) for line in sorted(kinds, key=lambda line: -len(kinds[line])))
