"""Streams and events. All work goes through the backend's one queue, which is an order that any streams allow."""

import contextlib
import time
from functools import partial
from typing import Any

import torch

from pytest_amdgpu.as_cuda.mapping import DISGUISE, Mapping


class Event:
    def __init__(self, mapping: Mapping, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._mapping, self._is_timed, self._seconds = mapping, enable_timing, 0.0

    def record(self, stream: object = None) -> None:
        if self._is_timed:
            self.synchronize()
            self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event._seconds - self._seconds)

    def synchronize(self) -> None:
        self._mapping.card.backend.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def wait(self, stream: object = None) -> None:
        pass


class Stream(Event, contextlib.nullcontext[None]):
    device = DISGUISE

    def __init__(self, mapping: Mapping, *_: Any, **__: Any) -> None:
        Event.__init__(self, mapping)
        self.enter_result = None

    wait_stream = wait_event = Event.wait

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event(self._mapping)).record()
        return event


def install(mapping: Mapping) -> None:
    def construct(ours: type, theirs: type, *args: Any, **kwargs: Any) -> Any:
        mapping.note(f"torch.cuda.{ours.__name__}")
        return ours(mapping, *args, **kwargs)

    for ours in (Event, Stream):  # as subclasses, which torch's compiler checks that they are
        theirs = getattr(torch.cuda, ours.__name__)
        mapping.set(torch.cuda, ours.__name__, type(ours.__name__, (theirs,), {"__new__": partial(construct, ours)}))
    only = Stream(mapping)
    for module in filter(None, [torch.cuda, getattr(torch, "accelerator", None)]):
        mapping.answer(module, "current_stream", lambda device=None: only)
        mapping.answer(module, "default_stream", lambda device=None: only)
        mapping.answer(module, "set_stream", lambda stream: None)
    mapping.answer(torch.cuda, "stream", contextlib.nullcontext)
    mapping.answer(torch.cuda, "is_current_stream_capturing", lambda: False)
