"""A tree of the ops that some code runs, from torch's legacy profiler.

It starts in microseconds, where Kineto takes milliseconds and prints to stderr.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy, _profiler_enabled
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig


class Span:
    __slots__ = ("end", "name", "parent", "start")

    def __init__(self, name: str, parent: "Span | None", start: Any) -> None:
        self.name, self.parent, self.start, self.end = name, parent, start, start

    @property
    def seconds(self) -> float:
        return float(self.start.cpu_elapsed_us(self.end)) / 1e6

    def ancestors(self) -> Iterator["Span"]:
        span = self.parent
        while span:
            yield span
            span = span.parent


@contextmanager
def profiled(spans: list[Span]) -> Iterator[None]:
    _enable_profiler_legacy(ProfilerConfig(ProfilerState.CPU, False, False, False, False, False, _ExperimentalConfig()))
    try:
        yield
    finally:
        for events in _disable_profiler_legacy():
            current: Span | None = None
            for event in events:
                kind = str(event.kind())
                if kind == "push":
                    current = Span(event.name(), current, event)
                    spans.append(current)
                elif kind == "pop" and current:
                    current.end, current = event, current.parent


def is_profiling() -> bool:
    return bool(_profiler_enabled())
