"""What goes on inside the program's own process, from the moment that it has imported torch."""

import faulthandler
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from types import TracebackType
from typing import NoReturn

import msgspec
import torch

from pytest_amdgpu.as_cuda.installing import map_cuda
from pytest_amdgpu.as_cuda.mapping import Card
from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.base.files import write_atomically
from pytest_amdgpu.prediction.ledger import Ledger, open_ledgers
from pytest_amdgpu.process import lifetime
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program import steps
from pytest_amdgpu.program.endings import ending_by
from pytest_amdgpu.program.observer import Observer


def attach(folder: Path, is_first: bool, stop: Callable[[], NoReturn]) -> "Attached | None":
    """In the processes that the program starts, `cuda` is mapped and nothing is checked."""
    request = msgspec.json.decode((folder / m.REQUEST).read_bytes(), type=m.Request)
    if is_first:
        return Attached(request, folder / m.SEEN, stop)
    if request.maps_cuda:
        map_cuda(partial(_open_card, request))
    return None


def _open_card(request: m.Request) -> Card:
    backend = registry.create(request.backend, request.profile)
    if request.maps_cuda:
        backend.describe()
        backend.device = backend.open(request.info.index)
    else:  # asking anything would start the runtime, before the program has set all of its variables
        backend.device = torch.device("cuda", 0)
    return Card(backend, request.info, lambda: request.has_bfloat16)


class Attached:
    def __init__(self, request: m.Request, file: Path, stop: Callable[[], NoReturn]) -> None:
        self._request, self._file, self._stop, self._process = request, file, stop, os.getpid()
        self._saving = threading.RLock()
        self._exit: BaseException | None = None
        self._has_placed = False
        lifetime.crash_quietly()
        faulthandler.enable(sys.__stderr__ or 2, all_threads=False)
        write_atomically(file, msgspec.json.encode(m.Seen(used_device=True)))  # it may die of opening it
        card = _open_card(request)
        self.backend = card.backend
        self._ledger = Ledger(carrying_on=True)
        open_ledgers.append(self._ledger)
        self._mapping = map_cuda(lambda: card) if request.maps_cuda else None
        if self._mapping:
            self._mapping.on_use = self._note_use
            self._mapping.card  # noqa: B018 (tensors that it makes on the device by another name are disguised too)
        self._observer = Observer(request, card.backend, self._save, self._stop_early)
        steps.listen(self._observer, card.backend.device.type)
        self._watch_exits()
        self._observer.start()

    def _note_use(self) -> None:
        if not self._has_placed:
            self._has_placed = True
            self._save()  # it may die of this very call

    def _watch_exits(self) -> None:
        leave = sys.exit

        def exit_and_note(status: str | int | None = None, /) -> NoReturn:
            if status and threading.current_thread() is threading.main_thread():
                # Launchers such as Hydra print an exception, and then exit.
                self._exit = sys.exc_info()[1] or SystemExit(status).with_traceback(_trace_of_caller())
            leave(status)

        sys.exit = exit_and_note
        if sys.excepthook is sys.__excepthook__:
            sys.excepthook = _print_traceback

    def finish(self) -> None:
        """The program is ending by itself, and its threads and exit handlers have run."""
        self._end("finished", self._exit or getattr(sys, "last_value", None))
        # Python flushes a file that was never closed when it frees it, so nothing of ours may keep one alive.
        self._exit = self._ledger.first_error = None
        gc.unfreeze()

    def _stop_early(self) -> NoReturn:
        """At once: a `finally` or `atexit` of the program's could publish a half-trained model."""
        self._end("stopped", None)
        self._stop()

    def _end(self, how: m.How, error: BaseException | None) -> None:
        if os.getpid() != self._process:
            return
        self._ledger.never_raises = True
        self._observer.finish()
        blocker = self._ledger.first_error or error
        ending = ending_by(blocker, self.backend, self._ledger, self._observer.ops) if blocker else m.Ending(how)
        seen = self._seen(ending, how == "stopped")
        if self.backend.predicts:
            seen.outcomes.append(self._ledger.outcome(self._ledger.stopped_by_blocker(error), error is None))
        self._write(seen)

    def _save(self) -> None:
        if os.getpid() == self._process:
            self._write(self._seen(None, False))

    def _seen(self, ending: m.Ending | None, was_stopped: bool) -> m.Seen:
        seen = self._observer.seen(ending, was_stopped)
        seen.used_device |= self._ledger.used_device
        if self._mapping:
            seen.mapped_calls = self._mapping.calls()
            seen.used_device = self._has_placed or (seen.used_device and self.backend.device.type != "cpu")
        elif torch.cuda.is_initialized():
            seen.device = self._device_in_use
        return seen

    @cached_property
    def _device_in_use(self) -> DeviceInfo:
        """The program may have chosen another device, or other settings, than we probed."""
        return self.backend.describe()[torch.cuda.current_device()]

    def _write(self, seen: m.Seen) -> None:
        with self._saving:
            write_atomically(self._file, msgspec.json.encode(seen))


def _trace_of_caller() -> TracebackType | None:
    trace = None
    for frame, line in traceback.walk_stack(sys._getframe(2)):
        trace = TracebackType(trace, frame, frame.f_lasti, line)
    return trace


def _print_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """As Python would have, without our frames."""
    report = traceback.TracebackException(kind, error, trace)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(str(Path(__file__).parents[1]))]
    print("".join(report.format()), end="", file=sys.stderr)
