"""A tree of the ops that some code runs, from torch's legacy profiler.

It starts in microseconds, where Kineto takes milliseconds and prints to stderr.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from pytest_amdgpu.base import torch_private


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


@cache
def _plain_config() -> Any:
    extras = [False] * 5
    return torch_private.ProfilerConfig(torch_private.ProfilerState.CPU, *extras, torch_private.ExperimentalConfig())


@contextmanager
def profiled(spans: list[Span]) -> Iterator[None]:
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
