"""The process between `check` and the program. It keeps the originals of the program's files, and cleans up after it.

It outlives `check`, so a program whose check is killed is still stopped, with all that it started, and undone.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Listener
from pathlib import Path
from typing import IO

import msgspec
import psutil

from pytest_amdgpu.base.files import write_atomically
from pytest_amdgpu.process import lifetime
from pytest_amdgpu.program.entry import ENDED, STOP
from pytest_amdgpu.program.files import audit
from pytest_amdgpu.program.files.undo_log import CannotKeep, FileChanges, UndoLog

LAUNCH, EXIT = "launch.json", "exit.json"
_POLL_SECONDS = 0.02
_DRAIN_SECONDS = 0.5


class Launch(msgspec.Struct, frozen=True):
    """Tells the guardian which command to run, and where to keep the originals of its files."""

    command: list[str]
    variables: dict[str, str]
    keep_in: str
    """The folder for the originals."""
    holds_system_calls: bool = True
    """Where the system can. Otherwise only Python processes announce their changes."""
    runs_again: bool = False


class Exit(msgspec.Struct, frozen=True):
    """The guardian's report of how the program ended, and of what it did to files."""

    status: int | None
    """None if we stopped it."""
    files: FileChanges
    refusal: str = ""
    """Why it was stopped before a change to a file."""
    left_running: int = 0
    """The processes that a program left behind as it ended by itself. They go on, as they would under `python`."""


def main() -> None:
    parent, folder = psutil.Process(int(sys.argv[1])), Path(sys.argv[2])
    _Guardian(msgspec.json.decode((folder / LAUNCH).read_bytes(), type=Launch), folder, parent).run()
    os._exit(0)  # the threads that listen never end


class _Guardian:
    def __init__(self, launch: Launch, folder: Path, parent: psutil.Process) -> None:
        self._launch, self._folder, self._parent = launch, folder.resolve(), parent
        self._log = UndoLog(Path(launch.keep_in), Path.cwd())
        self._must_stop = False
        self._refusal = ""
        self._cleanups = contextlib.ExitStack()

    def run(self) -> None:
        for name in ("SIGTERM", "SIGHUP", "SIGINT"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: setattr(self, "_must_stop", True))
        lifetime.adopt_orphans()
        lifetime.crash_quietly()
        program = self._start()
        leash, relay = lifetime.Leash(program.pid), _in_background(_relay, program.stdout)
        while program.poll() is None and not self._is_told_to_stop():
            lifetime.reap_orphans(but=program.pid)
            time.sleep(_POLL_SECONDS)
        status = None if self._is_told_to_stop() else program.returncode
        # A program that was killed has no more finished its files than one that we stop.
        is_cut_short = status is None or (lifetime.is_death(status) and not (self._folder / ENDED).exists())
        if is_cut_short or self._launch.runs_again:
            lifetime.end_descendants(leash)
            ending = Exit(status, self._log.undo(clears_new=self._launch.runs_again), self._refusal)
        else:
            leash.let_go()
            relay.join(_DRAIN_SECONDS)
            ending = Exit(status, self._log.keep(), left_running=len(lifetime.descendants()))
        relay.join(_DRAIN_SECONDS)
        self._cleanups.close()
        if self._is_orphaned():
            shutil.rmtree(self._folder, ignore_errors=True)
        else:
            write_atomically(self._folder / EXIT, msgspec.json.encode(ending))
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        while ending.left_running and lifetime.descendants():  # their system calls still pass through us
            time.sleep(1)

    def _is_told_to_stop(self) -> bool:
        return self._must_stop or (self._folder / STOP).exists() or self._is_orphaned()

    def _is_orphaned(self) -> bool:
        return not self._parent.is_running() or not lifetime.is_running(self._parent.pid)

    def _start(self) -> "subprocess.Popen[bytes]":
        """From a thread that stays, since a filter is one thread's, and a child is tied to the thread that made it."""
        started: list[subprocess.Popen[bytes]] = []
        # Threads inherit a filter too, so the one that serves it has to be there first.
        listeners: list[int | None] = []
        is_known = threading.Event()

        def serve_filter() -> None:
            is_known.wait()
            if sys.platform == "linux" and (listener := listeners[0]) is not None:
                seccomp.serve(listener, self._announce)

        def start() -> None:
            can_hold = sys.platform == "linux" and self._launch.holds_system_calls
            listeners.append(seccomp.filter_this_thread() if can_hold else None)
            is_known.set()
            address = self._listen_to_pythons() if listeners[0] is None else ""
            started.append(
                subprocess.Popen(
                    self._launch.command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env={**os.environ, **self._launch.variables, audit.ADDRESS: address},
                    start_new_session=True,
                    preexec_fn=None if sys.platform == "win32" else partial(lifetime.become_disposable, os.getpid()),
                )
            )
            threading.Event().wait()

        if sys.platform == "linux":
            from pytest_amdgpu.program.files import seccomp
        _in_background(serve_filter)
        starter = _in_background(start)
        while not started and starter.is_alive():
            time.sleep(0.001)
        return started[0]

    def _listen_to_pythons(self) -> str:
        listener = self._cleanups.enter_context(Listener(backlog=64))

        def serve() -> None:
            while listener.address:
                with contextlib.suppress(OSError, EOFError), listener.accept() as connection:
                    self._announce(*os.fsdecode(connection.recv_bytes()).split("\0"))
                    connection.send_bytes(b"go")

        _in_background(serve)
        return str(listener.address)

    def _announce(self, change: str, *paths: str) -> None:
        """It returns only if the change may go ahead."""
        if Path(paths[-1]).is_relative_to(self._folder):
            return
        try:
            self._log.before(change, *paths)
        except Exception as error:
            self._refusal = str(error) if isinstance(error, CannotKeep) else f"keeping {paths[-1]} failed: {error!r}."
            self._must_stop = True
            threading.Event().wait()


def _in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _relay(output: IO[bytes]) -> None:
    """With `check` gone, the program's processes must still be able to print."""
    while data := os.read(output.fileno(), 1 << 16):
        with contextlib.suppress(OSError):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
