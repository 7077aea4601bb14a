"""Notices ops that ran on the CPU, in a worker and in the user's own process alike.

No one signal shows them all, so the watcher reads three: warnings, lines on stderr, and the copies that torch's generic
fallback makes. `placement.py` judges what it finds.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any
from unittest import mock

import torch

from pytest_amdgpu.backends.protocol import FALLBACK_TEXT, Backend
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.checks.callers import UNKNOWN_PLACE, user_line
from pytest_amdgpu.checks.fallback_warnings import listening_to_warnings
from pytest_amdgpu.checks.placement import Fallbacks, Span, kernel_name
from pytest_amdgpu.numerics.wrapped_numbers import as_tensor
from pytest_amdgpu.process import stderr

GENERIC_FALLBACK = "aten::_to_cpu"
_LINE_PREFIX = "line::"
_FROM_NATIVE_CODE = " (Triggered internally"
_OUR_DEVICES = ("pytest_amdgpu.backends", "pytest_amdgpu.prediction")
_TRANSFERS = ("aten::_copy_from", "aten::_copy_from_and_resize")


class Watcher:
    """One for each device. Its blocks nest, and each gets all that happens within it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._audience: list[Fallbacks] = []
        self._is_in_worker = False
        # What has been seen since the last flush
        self._announced: Counter[tuple[str, str]] = Counter()
        self._unnamed: set[str] = set()
        self._warnings: set[str] = set()
        self._printed: set[str] = set()
        self._copied_back: Counter[str] = Counter()
        self._spans: list[Span] = []

        self._shown: set[str] = set()
        self._read_stderr: stderr.Read | None = None
        self._profiler = ExitStack()
        self._profiling = False
        self._pauses = self._naming_blocks = 0

    @contextmanager
    def watching(self, found: Fallbacks, in_worker: bool = False, may_relay: bool = True) -> Iterator[Fallbacks]:
        """Adds the fallbacks within the block to `found`, even if the block raises.

        A worker has no user's lines to find and nobody to show warnings to, which makes its blocks much cheaper.
        Turn `may_relay` off where a parent reads this process's stderr.
        """
        if self._backend.device.type == "cpu":
            yield found
            return
        with ExitStack() as signals:
            self._flush()
            if not self._audience:
                self._is_in_worker = in_worker
            every_time = "" if in_worker else f"(?s).*(?:{FALLBACK_TEXT})"
            signals.enter_context(listening_to_warnings(self._hear_warning, self._shows, every_time))
            if not self._read_stderr:
                self._read_stderr = signals.enter_context(stderr.reading_back(may_relay and found.wants_names))
                signals.callback(setattr, self, "_read_stderr", None)
            if not in_worker:
                signals.enter_context(self._in_users_code(found))
            self._audience.append(found)
            self._resume()
            try:
                yield found
            finally:
                self._flush()
                self._audience.remove(found)
                self._resume()

    @contextmanager
    def _in_users_code(self, found: Fallbacks) -> Iterator[None]:
        allocations = self._backend.allocations()
        with ExitStack() as patches:
            if not self._audience:
                self._shown.clear()
                with suppress(AttributeError):  # it may be None, or have no attributes to set
                    patches.enter_context(mock.patch.object(sys.stderr, "write", self._overhearing(sys.stderr.write)))
            if not self._audience and has_generic_fallback(self._backend):
                patches.enter_context(self._marking_copies())
                prepare = torch_private.PLACES["prepare_users_profiler"].replace(":", ".")
                patches.enter_context(mock.patch(prepare, self._before(torch_private.prepare_users_profiler)))
            try:
                yield
            finally:
                found.used_device |= self._backend.allocations() != allocations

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
    def naming(self) -> Iterator[list[Span]]:
        """Profiles one short block in any thread, for a program that runs too long to be profiled throughout.

        Afterwards the list has the ops that fell back.
        """
        spans: list[Span] = []
        silent: list[Span] = []
        wanted = has_generic_fallback(self._backend) and not torch_private.is_profiling()
        self._naming_blocks += wanted
        try:
            with profiled(spans) if wanted else nullcontext():
                yield silent
        finally:
            self._naming_blocks -= wanted
            if found := generic_fallbacks(spans):
                silent += found
                self._spans += spans
            self.hand_out()

    def hand_out(self) -> None:
        """Brings the open blocks' findings up to date."""
        if self._announced or self._copied_back or self._spans:
            self._flush()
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
        wanted = any(found.wants_names for found in self._audience)
        if wanted and not self._pauses and has_generic_fallback(self._backend) and not torch_private.is_profiling():
            self._profiler.enter_context(profiled(self._spans))
            self._profiling = True

    def _flush(self) -> None:
        """Stops the profiler, and hands out what has been seen since the last time."""
        self._profiler.close()
        if self._read_stderr and (written := self._read_stderr()):
            for line in self._announcements(written.decode(errors="replace")):
                if line not in self._printed:
                    self._note(line, UNKNOWN_PLACE)
        calls = self._silent_calls() + self._announced
        transferred = not self._is_in_worker and any(span.name in _TRANSFERS for span in self._spans)
        for found in self._audience:
            found.calls += calls
            found.unnamed |= self._unnamed
            found.used_device |= transferred or bool(calls)
            if self._is_in_worker:
                found.spans += self._spans
        self._profiling = False
        for seen in (self._announced, self._unnamed, self._warnings, self._printed, self._copied_back, self._spans):
            seen.clear()

    def _silent_calls(self) -> Counter[tuple[str, str]]:
        """An announcement names the overload, so the profiler's word counts only where there was none."""
        generic = generic_fallbacks(self._spans)
        if not generic and not self._copied_back:
            return Counter()
        known_lines = {line for _, line in self._announced}
        known_lines |= {line for found in self._audience for _, line in found.calls}
        lines = {
            span.parent.parent: span.name.removeprefix(_LINE_PREFIX)
            for span in self._spans
            if span.name.startswith(_LINE_PREFIX) and span.parent
        }
        for op, line in list(self._announced):  # one that came on stderr has no line of its own
            places = Counter(lines[x] for x in generic if x in lines and kernel_name(x.name) == kernel_name(op))
            if line == UNKNOWN_PLACE and places:
                del self._announced[op, line]
                self._announced.update({(op, place): count for place, count in places.items()})
        announced = {kernel_name(op) for op, _ in self._announced}
        silent = [call for call in generic if kernel_name(call.name) not in announced]
        named = [(f"{call.name}.*", lines.get(call, UNKNOWN_PLACE)) for call in silent]
        unnamed = {("", line): count for line, count in self._copied_back.items() if line not in known_lines}
        return Counter(named) + Counter(unnamed)

    def _note(self, announcement: str, line: str) -> None:
        op = self._backend.fallback_in(announcement) or ""
        self._announced[op, line] += 1
        if not op:
            self._unnamed.add(announcement.partition(_FROM_NATIVE_CODE)[0][:300])

    def _hear_warning(self, message: str) -> None:
        if (op := self._backend.fallback_in(message)) is not None:
            if op or self._is_in_worker or self._is_the_backends(message):
                self._note(message, UNKNOWN_PLACE if self._is_in_worker else user_line())
            self._warnings.update(filter(str.strip, message.splitlines()))

    def _is_the_backends(self, warning: str) -> bool:
        """A library may warn that its own work "runs on the CPU"."""
        own = tuple(f"{name}." for name in (*self._backend.modules, *_OUR_DEVICES))
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
        return _FROM_NATIVE_CODE in warning or any(f"{name}.".startswith(own) for name in callers)

    def _overhearing(self, write: Callable[[str], int]) -> Callable[[str], int]:
        """`sys.stderr` need not lead to the file descriptor, and only here is the user's line known."""

        def overhear(text: str) -> int:
            written = write(text)
            for line in self._announcements(text):
                self._printed.add(line)
                if self._backend.fallback_in(line):  # a program's own log may say that something "runs on the CPU"
                    self._note(line, user_line())
            return written

        return overhear

    def _announcements(self, text: str) -> Iterator[str]:
        """The lines of stderr that tell of a fallback, but for a warning that is shown, with its line of source."""
        follows_warning = False
        for line in text.splitlines():
            is_source = follows_warning and line.startswith("  ")
            is_heard = any(warning in line for warning in self._warnings)
            if not (is_heard or is_source) and self._backend.fallback_in(line) is not None:
                yield line
            follows_warning = is_heard or "Warning: " in line

    def _shows(self, message: str) -> bool:
        """Each op's warning is shown once, and all other warnings as ever."""
        op = self._backend.fallback_in(message)
        if self._is_in_worker or op is None:
            return not self._is_in_worker
        if op in self._shown or not self._audience:
            return False
        self._shown.add(op)
        return True

    @contextmanager
    def _marking_copies(self) -> Iterator[None]:
        """A fallback that gives no warning still copies its arguments, and that is the moment to note the line."""

        def to_cpu(arguments: list[Any]) -> list[torch.Tensor]:
            if not ((self._profiling or self._naming_blocks) and torch_private.is_profiling()):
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
    return [x.cpu() if isinstance(x, torch.Tensor) else as_tensor(x, first) for x in arguments]


_watchers: dict[torch.device, Watcher] = {}


def watcher_for(backend: Backend) -> Watcher:
    """Returns the one fallback watcher of a backend's device, which is made on first use."""
    if backend.device not in _watchers:
        _watchers[backend.device] = Watcher(backend)
    return _watchers[backend.device]


def watch_fallbacks(backend: Backend, found: Fallbacks) -> AbstractContextManager[Fallbacks]:
    """Collects in `found` the ops that run on the CPU during a suite's step, in a worker."""
    return watcher_for(backend).watching(found, in_worker=True)


@contextmanager
def unwatched() -> Iterator[None]:
    """Stops noting fallbacks within the block.

    This is for work under a dispatch mode, where other backward formulas run than the user's own code would.
    """
    with ExitStack() as watchers:
        for watcher in _watchers.values():
            watchers.enter_context(watcher.looking_away())
        yield


def has_generic_fallback(backend: Backend) -> bool:
    return backend.device.type not in ("cpu", "cuda")


def generic_fallbacks(spans: Iterable[Span]) -> list[Span]:
    """Finds the profiled ops that went through torch's generic CPU fallback.

    torch's generic fallback copies its arguments with `_to_cpu`, whether or not the backend warns.
    """
    return list(dict.fromkeys(span.parent for span in spans if span.name == GENERIC_FALLBACK and span.parent))


@cache
def _plain_config() -> Any:
    extras = [False] * 5
    return torch_private.ProfilerConfig(torch_private.ProfilerState.CPU, *extras, torch_private.ExperimentalConfig())


@contextmanager
def profiled(spans: list[Span]) -> Iterator[None]:
    """With torch's legacy profiler, which starts in microseconds. Kineto takes milliseconds, and prints to stderr."""
    torch_private.start_profiler(_plain_config())
    try:
        yield
    finally:
        for events in torch_private.stop_profiler():
            current: Span | None = None
            for event in events:
                kind = str(event.kind())
                if kind == "push":
                    current = Span(event.name(), current, event)
                    spans.append(current)
                elif kind == "pop" and current:
                    current.end, current = event, current.parent
