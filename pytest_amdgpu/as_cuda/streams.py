"""Streams and events. All work goes through the backend's one queue, which is an order that any streams allow."""

import itertools
import sys
import threading
import time
from typing import Any

import torch

from pytest_amdgpu.as_cuda.mapping import DISGUISE, Function, Mapping, names_cuda
from pytest_amdgpu.as_cuda.runtime import modules
from pytest_amdgpu.backends.sim.accelerator import class_made_by


class _OnTheQueue:
    device = DISGUISE

    def __init__(self, mapping: Mapping) -> None:
        self._mapping = mapping

    def synchronize(self) -> None:
        self._mapping.card.backend.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True


class Event(_OnTheQueue):
    cuda_event = event_id = 0

    def __init__(self, mapping: Mapping, is_timed: bool = False) -> None:
        super().__init__(mapping)
        self._is_timed = is_timed
        self._seconds: float | None = None

    def record(self, stream: object = None) -> None:
        if self._is_timed:
            self.synchronize()
            self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be created with enable_timing=True, and recorded.")
        return 1000 * (end_event._seconds - self._seconds)

    def wait(self, stream: object = None) -> None:
        pass


class _Selected(threading.local):
    def __init__(self) -> None:
        self.streams: list[Stream] = []
        """The innermost is last. With none, the default stream is current."""


_selected = _Selected()


class Stream(_OnTheQueue):
    device_index, device_type = 0, 1

    def __init__(self, mapping: Mapping, number: int = 0, priority: int = 0) -> None:
        super().__init__(mapping)
        self.stream_id = self.cuda_stream = self.native_handle = number
        self.priority = priority

    def __enter__(self) -> "Stream":
        _selected.streams.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _selected.streams.pop()

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event(self._mapping)).record()
        return event

    def is_capturing(self) -> bool:
        return False

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream:
            self.stream.__enter__()

    def __exit__(self, *error: object) -> None:
        if self.stream:
            self.stream.__exit__()


def install(mapping: Mapping) -> None:
    """Replaces CUDA's streams and events with stand-ins that work on the selected device."""
    default, numbers = Stream(mapping), itertools.count(1)

    def stream(device: Any = None, priority: int = 0, **kwargs: Any) -> Stream:
        mapping.require_first(device)
        return Stream(mapping, next(numbers), priority)

    def event(
        enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> Event:
        return Event(mapping, enable_timing)

    def select(stream: Stream | None) -> None:
        if stream:
            _selected.streams[-1:] = [stream]

    _replace_class(mapping, Stream, stream, stream)
    _replace_class(mapping, Event, event, lambda device=None, **options: event(**options))
    mapping.set(torch.cuda, "StreamContext", class_made_by(torch.cuda.StreamContext, StreamContext, StreamContext))
    for module in modules("graphs"):
        mapping.answer(module, "current_stream", lambda: (_selected.streams or [default])[-1])
        mapping.answer(module, "default_stream", lambda: default)
        mapping.answer(module, "set_stream", select)
        mapping.answer(module, "is_current_stream_capturing", lambda: False)
    mapping.answer(torch.cuda, "stream", StreamContext)


def _replace_class(mapping: Mapping, ours: type, for_cuda: Function, for_any_device: Function) -> None:
    """Both `torch.cuda.Stream` and `torch.Stream`, or both kinds of event."""
    name = ours.__name__
    generic = getattr(torch, name)

    def construct(*args: Any, **kwargs: Any) -> Any:
        mapping.note(f"torch.cuda.{name}")
        return for_cuda(*args, **kwargs)

    def construct_generic(*args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        is_mapped = (device is None or names_cuda(device)) and not mapping.is_insider(sys._getframe(2))
        return (for_any_device if is_mapped else generic)(*args, **kwargs)

    stand_in = class_made_by(getattr(torch.cuda, name), construct, ours)
    for module in (torch.cuda, torch.cuda.streams):
        mapping.set(module, name, stand_in)
    mapping.set(torch, name, class_made_by(generic, construct_generic, ours))
