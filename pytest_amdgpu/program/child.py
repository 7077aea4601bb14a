"""What goes on inside each of the program's Python processes, from the moment that it has imported torch."""

import _thread
import contextlib
import faulthandler
import gc
import multiprocessing.process
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import msgspec
import torch
from msgspec.structs import replace

from pytest_amdgpu.as_cuda.installing import map_cuda
from pytest_amdgpu.as_cuda.mapping import Card
from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.protocol import Backend, DeviceInfo
from pytest_amdgpu.checks.fallback import watcher_for
from pytest_amdgpu.prediction.ledger import open_ledgers
from pytest_amdgpu.prediction.rocm.ledger import ledger_for
from pytest_amdgpu.process import lifetime
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program import steps
from pytest_amdgpu.program.call_log import CallLog
from pytest_amdgpu.program.compiled_graphs import follow_compiler
from pytest_amdgpu.program.device_errors import FailedCall
from pytest_amdgpu.program.each_call import Thread
from pytest_amdgpu.program.endings import ending_by
from pytest_amdgpu.program.interception import Interception, leave_this_thread, paused
from pytest_amdgpu.program.observer import HERE, Observer
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.workarounds.applying import apply
from pytest_amdgpu.workarounds.collecting import Collector

_SAVING_SECONDS = 0.5


class Attached:
    """Sets the mapping and the checks up in this process, and keeps its file up to date for `check`."""

    def __init__(self, folder: Path, is_first: bool, stop: Callable[[], NoReturn]) -> None:
        self._folder, self._is_first, self._exit_at_once = folder, is_first, stop
        request = self._request = msgspec.json.decode((folder / m.REQUEST).read_bytes(), type=m.Request)
        self._backend = registry.create(request.backend, request.profile)
        self._watch = contextlib.ExitStack()
        self._mapping = map_cuda(lambda: self._card, self._backend) if request.maps_cuda else None
        if self._mapping:
            self._mapping.on_use, self._mapping.obeys_visibility = self.note_use, True
        self._begin()
        lifetime.crash_quietly()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin_in_fork)
        steps.listen(lambda: self._observer, request.device == "cpu")
        self._watch_exits()
        # A prediction judges calls within its device, and a mode would change the ones that arrive there.
        self._interception = None if request.is_prediction else Interception(_new_thread)
        follow_compiler(lambda: self._observer.graphs, request.checks_values)

    def _begin(self) -> None:
        self._pid = os.getpid()
        self._saving = threading.RLock()
        self._saved = b""
        self._has_begun_saving = self._has_used_device = self._has_ended = False
        self._exit: BaseException | None = None
        self._ending: m.Ending | None = None
        self._fatal_calls: list[FailedCall | None] = []
        self._ledger = ledger_for(self._backend, self._request.info)
        self._ledger.carrying_on = True
        if self._is_first:
            self._ledger.read_project(Path(self._request.program.script).parent)
        open_ledgers[:] = [self._ledger]
        self._observer = Observer(self._request, self)
        if self._request.collects_failures:
            self._observer.calls.checker = Collector(
                self._folder / m.FAILURES, self._backend, self._request.device == "cpu"
            )

    def _begin_in_fork(self) -> None:
        """Most forks, such as a DataLoader's, never use the device, and then write no file."""
        fallbacks, self._is_first = self._observer.fallbacks, False
        self._begin()
        self._observer.fallbacks = fallbacks
        fallbacks.calls.clear()
        faulthandler.disable()

    # The device

    @cached_property
    def _card(self) -> Card:
        request, backend = self._request, self._backend
        if request.maps_cuda:
            self._begin_saving()  # it may die of opening the device
            with paused():
                backend.describe()
                backend.device = backend.open(request.info.index)
        else:  # asking anything would start the runtime, before the program has set all of its variables
            backend.device = torch.device("cuda", 0)
        if request.workarounds:
            with paused():
                apply(request.workarounds, request.backend, request.info, request.device)
        self._watch.enter_context(watcher_for(backend).watching(self._observer.fallbacks, may_relay=False))
        return Card(backend, request.info, lambda: request.has_bfloat16)

    @property
    def backend(self) -> Backend:
        """Opens the device, if that has not been done."""
        return (self._mapping.card if self._mapping else self._card).backend

    def note_use(self) -> None:
        if self._interception and not torch.compiler.is_compiling():
            self._interception.reach_this_thread()
        if not self._has_used_device:
            self._has_used_device = True
            self._begin_saving()  # it may die of this very call

    def open_log(self) -> CallLog:
        if self._request.device != "cpu":  # there, only the mapping can tell that the program wants a GPU
            self.note_use()
        return CallLog(self._folder, self._pid)

    @cached_property
    def _device_in_use(self) -> DeviceInfo:
        """The program may have chosen another device, or other settings, than we probed."""
        return self._backend.describe()[torch.cuda.current_device()]

    # Its ending

    def _watch_exits(self) -> None:
        leave = sys.exit

        def exit_and_note(status: str | int | None = None, /) -> NoReturn:
            if status and threading.current_thread() is threading.main_thread():
                # Launchers such as Hydra print an exception, and then exit.
                self._exit = self._exit or sys.exc_info()[1] or SystemExit(status).with_traceback(_trace_of_caller())
            leave(status)

        sys.exit = exit_and_note
        if sys.excepthook is sys.__excepthook__:
            sys.excepthook = _print_traceback
        _note_errors_of_run(threading.Thread, "_bootstrap_inner", self._note_dead_thread)
        _note_errors_of_run(multiprocessing.process.BaseProcess, "_bootstrap", lambda e: setattr(self, "_exit", e))

    def _note_dead_thread(self, error: BaseException) -> None:
        """One that died of something else, such as a failed upload, is not our business."""
        ending = self._ending_by(error)
        if ending.culprit in ("device", "tool") or (not ending.culprit and self._fatal_calls[-1]):
            assert ending.failure
            detail = f"{ending.failure.detail}\nIt ended one of the program's threads."
            self._ending = self._ending or replace(ending, failure=replace(ending.failure, detail=detail))
            self._begin_saving()

    def _ending_by(self, error: BaseException) -> m.Ending:
        self._fatal_calls.append(call := self._observer.errors.call_behind(error))
        return ending_by(error, call, self._request, self._backend, self._ledger, self._observer.calls)

    def finish(self) -> None:
        """The process is ending by itself, and its threads and exit handlers have run."""
        self._end(self._exit or getattr(sys, "last_value", None), by_itself=True)
        # Python flushes a file that was never closed when it frees it, so nothing of ours may keep one alive.
        self._exit = self._ledger.first_error = None
        gc.unfreeze()

    def stop(self) -> NoReturn:
        """At once: a `finally` or `atexit` of the program's could publish a half-trained model."""
        self._end(None, by_itself=False)
        self._exit_at_once()

    def _end(self, error: BaseException | None, by_itself: bool) -> None:
        leave_this_thread()
        self._ledger.never_raises = True
        with self._saving:
            if error and not self._ledger.first_error:
                ending = self._ending_by(error)
                self._ending = ending if not self._ending or ending.culprit == "device" else self._ending
            if self._has_used_device:
                with contextlib.suppress(RuntimeError):  # the device may be lost
                    self._observer.calls.settle()
                    self._observer.conclude_measurements(by_itself)
            self._watch.close()
            self._has_ended = True
            if self._has_begun_saving or self._ending or self._is_first:
                self._write(self._seen(error), is_last=True)

    # Its file

    def _begin_saving(self) -> None:
        if not self._has_begun_saving:
            self._has_begun_saving = True
            with contextlib.suppress(OSError):  # the check has ended, and left this process running
                stack = os.open(m.stack_file(self._folder, self._pid), os.O_WRONLY | os.O_CREAT)
                faulthandler.enable(stack, all_threads=False)
            # Not one of `threading`'s, for which a program that joins all threads would wait.
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts none once shutdown has begun
                _thread.start_new_thread(self._keep_saving, ())
        self.save()

    def _keep_saving(self) -> None:
        while not self._has_ended and self._folder.is_dir():
            time.sleep(_SAVING_SECONDS)
            self._save(asks_device=False)

    def save(self) -> None:
        self._save(asks_device=True)

    def _save(self, asks_device: bool) -> None:
        # Another thread may change what is being read. The next save makes up for it.
        with self._saving, contextlib.suppress(RuntimeError):
            if asks_device and not self._mapping and torch.cuda.is_initialized():
                self._device_in_use  # noqa: B018 (the saving thread must not be the first to ask)
            if not self._has_ended:
                self._write(self._seen(None), is_last=False)

    def _seen(self, error: BaseException | None) -> m.Seen:
        observer, ledger = self._observer, self._ledger
        if ledger.first_error and not self._ending:
            self._ending = self._ending_by(ledger.first_error)
        outcomes, coverage = observer.outcomes(self._fatal_calls), observer.coverage()
        if self._request.is_prediction:
            outcomes.append(ledger.outcome(ledger.stopped_by_blocker(error), error is None))
        elif advice := ledger.advice(error):
            outcomes.append(Outcome(status=None, family=m.ERRORS, notes=advice))
        return m.Seen(
            self._pid,
            self._is_first,
            self._has_used_device or ledger.used_device,
            observer.count.steps,
            observer.count.unit,
            replace(coverage, news=coverage.news + len(ledger.counts)),
            outcomes,
            observer.seen_fallbacks(),
            self._mapping.calls() if self._mapping else {},
            self._ending,
            self._has_ended,
            observer.memory_is_growing,
            "TORCHELASTIC_RUN_ID" in os.environ
            or (torch.distributed.is_available() and torch.distributed.is_initialized()),
            vars(self).get("_device_in_use"),
        )

    def _write(self, seen: m.Seen, is_last: bool) -> None:
        if (content := msgspec.json.encode(seen)) == self._saved:
            return
        file = m.seen_file(self._folder, self._pid)
        for _ in range(50 if is_last else 1):
            try:
                file.with_suffix(".draft").write_bytes(content)
                file.with_suffix(".draft").replace(file)
            except PermissionError:  # on Windows, while `check` is reading it
                time.sleep(0.01)
            except OSError:
                return
            else:
                self._saved = content
                return


def _new_thread() -> Thread:
    HERE.thread = Thread()
    return HERE.thread


def _note_errors_of_run(owner: type, starter: str, note: Callable[[BaseException], None]) -> None:
    """Threads and processes catch whatever their `run` raises, and the program may replace the hook that reports it."""
    start = getattr(owner, starter)

    def start_and_note(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = self.run

        def run_and_note() -> None:
            del self.run
            try:
                run()
            except Exception as error:
                note(error)
                raise

        vars(self)["run"] = run_and_note
        return start(self, *args, **kwargs)

    setattr(owner, starter, start_and_note)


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
