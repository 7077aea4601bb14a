"""The process in which a program runs."""

import faulthandler
import multiprocessing.spawn
import os
import runpy
import sys
import threading
import traceback
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from pytest_amdgpu.as_cuda.installing import map_cuda
from pytest_amdgpu.as_cuda.mapping import Card
from pytest_amdgpu.backends import registry
from pytest_amdgpu.base import lifetime
from pytest_amdgpu.base.files import write_atomically
from pytest_amdgpu.prediction.ledger import Ledger, open_ledgers
from pytest_amdgpu.prediction.stand_in import offer_torch_directml
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program import steps
from pytest_amdgpu.program.endings import ending_by
from pytest_amdgpu.program.observer import Observer


def main() -> None:
    lifetime.become_disposable(int(sys.argv[1]))
    faulthandler.enable(all_threads=False)
    attempt = msgspec.json.decode(Path(sys.argv[2]).read_bytes(), type=m.Attempt)
    _Host(attempt, Path(sys.argv[3])).run()


def _open_card(attempt: m.Attempt) -> Card:
    backend = registry.create(attempt.backend, attempt.profile)
    backend.describe()
    backend.device = backend.open(attempt.info.index)
    return Card(backend, attempt.info, lambda: attempt.has_bfloat16)


class _Host:
    def __init__(self, attempt: m.Attempt, file: Path) -> None:
        self._attempt, self._file, self._process = attempt, file, os.getpid()
        card = _open_card(attempt)
        self._backend = card.backend
        self._ledger = Ledger(carrying_on=attempt.carries_on)
        open_ledgers.append(self._ledger)
        if attempt.info.imitates == "directml":
            offer_torch_directml(lambda: card.backend.device)
        self._mapping = map_cuda(lambda: card) if attempt.maps_cuda else None
        self._has_placed = False
        if self._mapping:
            self._mapping.on_use = self._note_use
            self._mapping.card  # noqa: B018 (tensors that it makes on the device by another name are disguised too)
            _map_in_spawned_processes(attempt)
        self._observer = Observer(attempt, card.backend, self._save, partial(self._end, m.Ending("stopped")))
        self._saving = threading.RLock()

    def _note_use(self) -> None:
        if not self._has_placed:
            self._has_placed = True
            self._save()  # it may die of this very call

    def run(self) -> NoReturn:
        program, ending = self._attempt.program, m.Ending("finished")
        sys.argv[:] = [program.target, *program.arguments]
        sys.path.insert(0, os.getcwd() if program.is_module else str(Path(program.target).resolve().parent))
        steps.listen(self._observer, self._backend.device.type)
        self._observer.start()
        try:
            if program.is_module:
                runpy.run_module(program.target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(program.target, run_name="__main__")
            for thread in threading.enumerate():  # as Python does before it ends
                if not thread.daemon and thread is not threading.current_thread() and not _is_a_pools(thread):
                    thread.join()
        except BaseException as error:
            if os.getpid() != self._process:
                raise
            ending = ending_by(error, self._backend, self._ledger)
            if ending.how == "raised":
                _print_traceback(error)
        self._end(ending)

    def _end(self, ending: m.Ending) -> NoReturn:
        """At once: a `finally` or `atexit` of a program that we stopped could save a half-trained model."""
        if os.getpid() == self._process:
            self._ledger.carrying_on = True
            self._observer.finish()
            self._save(ending)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(0)

    def _save(self, ending: m.Ending | None = None) -> None:
        with self._saving:
            seen = self._observer.seen(ending)
            seen.used_device |= self._ledger.used_device
            if self._mapping:
                seen.mapped_calls = self._mapping.calls()
                seen.used_device = self._has_placed or (seen.used_device and self._backend.device.type != "cpu")
            if self._backend.predicts and ending:
                stopped = self._attempt.carries_on or ending.how == "predicted"
                seen.outcomes.append(self._ledger.outcome(stopped, ending.failure is None))
            write_atomically(self._file, msgspec.json.encode(seen))


def _is_a_pools(thread: threading.Thread) -> bool:
    """Those wait for work until Python itself tells them to end."""
    return thread in getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", ())


def _print_traceback(error: BaseException) -> None:
    """As Python would have, without our frames."""
    if isinstance(error, SystemExit):
        return
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parents[1]), runpy.__file__, "<frozen runpy>")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    print("".join(report.format()), end="", file=sys.stderr)


class _MappingOnArrival:
    def __init__(self, attempt: m.Attempt) -> None:
        self._attempt = attempt

    def __reduce__(self) -> tuple[Any, ...]:
        return map_cuda, (partial(_open_card, self._attempt),)


def _map_in_spawned_processes(attempt: m.Attempt) -> None:
    """A DataLoader's worker on Windows runs the top of the script again, which may well ask for CUDA."""
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"cuda": _MappingOnArrival(attempt)}
