"""Notices CPU fallbacks in the user's own process, with the line that caused each.

It reads the signals of `fallback.py`. Unlike a worker's watch, it has to nest, to let other warnings through, and to
make way for the user's own profiler.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy
import torch

from pytest_amdgpu.backends.protocol import FALLBACK_TEXT, Backend
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.checks.callers import user_line
from pytest_amdgpu.checks.fallback import GENERIC_FALLBACK, generic_fallbacks, has_generic_fallback, unwarned
from pytest_amdgpu.checks.fallback_warnings import listening_to_warnings
from pytest_amdgpu.checks.profiling import Span, profiled

_LINE_PREFIX = "line::"
_TRANSFERS = ("aten::_copy_from", "aten::_copy_from_and_resize")


@dataclass(eq=False)
class Sightings:
    wants_names: bool = True
    """Naming a fallback that gives no warning takes the profiler, whose records pile up in a long test."""
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By op and line. The op is "" if nothing names it, and lacks its overload if only the profiler does."""
    used_device: bool = False

    @property
    def ops(self) -> list[str]:
        return sorted({op for op, _ in self.calls if op})


class Watcher:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._audience: list[Sightings] = []
        self._warned: Counter[tuple[str, str]] = Counter()
        self._shown: set[str] = set()
        self._copied_back: Counter[str] = Counter()
        self._spans: list[Span] = []
        self._profiler = ExitStack()
        self._profiling = False
        self._pauses = 0

    @contextmanager
    def watching(self, sightings: Sightings) -> Iterator[Sightings]:
        if self._backend.device.type == "cpu":
            yield sightings
            return
        allocations = self._backend.allocations()
        with ExitStack() as signals:
            self._flush()
            signals.enter_context(listening_to_warnings(self._hear, self._shows, f"(?s).*(?:{FALLBACK_TEXT})"))
            if not self._audience:
                self._shown.clear()
            if not self._audience and has_generic_fallback(self._backend):
                signals.enter_context(self._marking_copies())
                prepare = torch_private.PLACES["prepare_users_profiler"].replace(":", ".")
                signals.enter_context(mock.patch(prepare, self._before(torch_private.prepare_users_profiler)))
            self._audience.append(sightings)
            self._resume()
            try:
                yield sightings
            finally:
                self._flush()
                self._audience.remove(sightings)
                self._resume()
                sightings.used_device |= self._backend.allocations() != allocations

    @contextmanager
    def without_profiler(self) -> Iterator[None]:
        """Its records take time and pile up, which a benchmark or a leak check would see."""
        self._flush()
        self._pauses += 1
        try:
            yield
        finally:
            self._flush()
            self._pauses -= 1
            self._resume()

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        with self.without_profiler():
            audience, self._audience = self._audience, []
            try:
                yield
            finally:
                self._flush()
                self._audience = audience

    def _before(self, start_profiler: Any) -> Any:
        def make_way(*args: Any, **kwargs: Any) -> Any:
            self._flush()
            return start_profiler(*args, **kwargs)

        return make_way

    def _resume(self) -> None:
        wanted = any(sightings.wants_names for sightings in self._audience)
        if wanted and not self._pauses and has_generic_fallback(self._backend) and not torch_private.is_profiling():
            self._profiler.enter_context(profiled(self._spans))
            self._profiling = True

    def _flush(self) -> None:
        """Stops the profiler, and hands out what has been seen since the last time."""
        self._profiler.close()
        calls = self._warned + self._silent_calls()
        transferred = any(span.name in _TRANSFERS for span in self._spans)
        for sightings in self._audience:
            sightings.calls += calls
            sightings.used_device |= transferred or bool(calls)
        self._profiling = False
        for seen in (self._warned, self._copied_back, self._spans):
            seen.clear()

    def _silent_calls(self) -> Counter[tuple[str, str]]:
        known_lines = {line for _, line in self._warned}
        known_lines |= {line for sightings in self._audience for _, line in sightings.calls}
        lines = {
            span.parent.parent: span.name.removeprefix(_LINE_PREFIX)
            for span in self._spans
            if span.name.startswith(_LINE_PREFIX) and span.parent
        }
        silent = unwarned(generic_fallbacks(self._spans), (op for op, _ in self._warned))
        named = [(call.name, lines.get(call, "an unknown place")) for call in silent]
        unnamed = {("", line): count for line, count in self._copied_back.items() if line not in known_lines}
        return Counter(named) + Counter(unnamed)

    def _hear(self, message: str) -> None:
        op = self._backend.fallback_in(message)
        if op is not None:
            self._warned[op, user_line()] += 1

    def _shows(self, message: str) -> bool:
        """Each op's warning is shown once, and all other warnings as ever."""
        op = self._backend.fallback_in(message)
        if op is None:
            return True
        is_new = op not in self._shown
        self._shown.add(op)
        return is_new

    @contextmanager
    def _marking_copies(self) -> Iterator[None]:
        """A fallback that gives no warning still copies its arguments, and that is the moment to note the line."""

        def to_cpu(arguments: list[Any]) -> list[torch.Tensor]:
            if not self._profiling:
                self._copied_back[user_line()] += 1
                return _on_host(arguments)
            with torch.profiler.record_function(_LINE_PREFIX + user_line()):
                return _on_host(arguments)

        if torch_private.has_kernel(GENERIC_FALLBACK, "PrivateUse1"):
            yield
            return
        with torch_private.scoped_library("aten", "IMPL") as library:
            library.impl("_to_cpu", to_cpu, "PrivateUse1")
            yield


def _on_host(arguments: list[Any]) -> list[torch.Tensor]:
    first = next(x for x in arguments if isinstance(x, torch.Tensor))
    return [x.cpu() if isinstance(x, torch.Tensor) else _as_tensor(x, first) for x in arguments]


def _as_tensor(number: complex, beside: torch.Tensor) -> torch.Tensor:
    """The 2 of `x % 2` reaches Python as a number, and has to go back as a tensor that gives the same dtype."""
    whole = torch.from_numpy(numpy.asarray(number))
    wanted = torch.result_type(beside, number)
    return whole if torch.result_type(beside, whole) == wanted else whole.to(wanted)


_watchers: dict[torch.device, Watcher] = {}


def watcher_for(backend: Backend) -> Watcher:
    return _watchers.setdefault(backend.device, Watcher(backend))


@contextmanager
def unwatched() -> Iterator[None]:
    """For work under a dispatch mode, where other backward formulas run than the user's own code would."""
    with ExitStack() as watchers:
        for watcher in _watchers.values():
            watchers.enter_context(watcher.looking_away())
        yield
