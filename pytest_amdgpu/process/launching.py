"""Runs child processes that may crash, hang, print without end or refuse to die."""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from pytest_amdgpu.base.files import decode_text
from pytest_amdgpu.process import lifetime

KILL_SECONDS = 10
"""A process that is stuck in a driver may never die, so nothing waits for it for longer."""
PYTHON_VARIABLES = {"PYTHONIOENCODING": "utf-8:backslashreplace", "PYTEST_AMDGPU_EXEC_PLAN": ""}
"""The second keeps the workarounds of an enclosing `exec` out of what we measure."""
_POLL_SECONDS = 0.1
_LINE_BYTES, _QUEUED_BATCHES, _MOST_LINES = 1 << 16, 100, 2000
_LOG_BYTES = 64 << 20


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs a module's `main`, whose `sys.argv` goes on with our process id and the arguments."""
    given = [str(os.getpid()), *arguments]
    # The child sees the modules that we see, and not whatever lies in the current folder.
    bootstrap = f"import sys; sys.path[:] = sys.argv[{len(given) + 1}:]; from {module} import main; main()"
    return [sys.executable, "-c", bootstrap, *given, *sys.path]


class Log:
    """What a child prints. A file, since a pipe would need draining for the child to read its own native output."""

    def __init__(self, is_kept: bool = True) -> None:
        """One that is not kept needs no temporary folder, and is always empty."""
        self.file = tempfile.TemporaryFile("a+b", buffering=0) if is_kept else open(os.devnull, "r+b", buffering=0)  # noqa: SIM115

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def tail(self, most_bytes: int) -> str:
        self.file.seek(max(0, self.size - most_bytes))
        return self.file.read(most_bytes).decode(errors="replace")

    def clear(self) -> None:
        if self.size:
            self.file.truncate(0)
            self.file.seek(0)

    def close(self) -> None:
        self.file.close()


class Program:
    """A running program. Closing it ends it, and all that it started.

    With a log, which takes its stderr, its stdin and stdout are left for a dialogue. With none it gets no input, and
    its two output streams share one pipe, so no file is written and the order of the lines is kept.
    """

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        log: Log | None = None,
        longest_line: int = _LINE_BYTES,
        is_leashed: bool = True,
    ) -> None:
        """One that is not leashed is left to end by itself, even if this process is killed."""
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE if log else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log.file if log else subprocess.STDOUT,
            bufsize=0,
            env={**os.environ, **(variables or {})},
            # Ctrl-C is for the parent, which then ends the child. Otherwise it would look like a crash.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._leash = lifetime.Leash(self._process.pid) if is_leashed else None
        self._log = log
        self._batches: queue.Queue[list[bytes]] = queue.Queue(_QUEUED_BATCHES)
        self._lines: deque[bytes] = deque()
        self._closed = False
        threading.Thread(target=self._read, args=[longest_line], name="amdgpu-reader", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def _read(self, longest_line: int) -> None:
        """Hands over all the lines that have come at once, since each hand-over costs more than a small case."""
        assert self._process.stdout
        with self._process.stdout as pipe, open(pipe.fileno(), "rb", closefd=False) as buffered:
            while not self._closed:
                lines = [buffered.readline(longest_line) for _ in range(max(buffered.peek().count(b"\n"), 1))]
                self._batches.put(lines)
                if not lines[-1]:
                    return

    def write(self, data: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # the next `line` shows the death
            rest = memoryview(data)
            while rest:
                rest = rest[self._process.stdin.write(rest) :]

    def line(self, deadline: float) -> bytes | None:
        """The next line: b"" at the end of the output, and None at the deadline, a `time.monotonic()`."""
        while time.monotonic() < deadline:
            if self._lines:
                return self._lines.popleft()
            ended = not self.alive
            try:
                self._lines += self._batches.get(timeout=_POLL_SECONDS)
                return self._lines.popleft()
            except queue.Empty:
                if ended:  # something that it started still holds the pipe
                    return b""
                if self._log and self._log.size > _LOG_BYTES:
                    self._log.clear()
        return None

    def exit_status(self, deadline: float | None = None) -> int | None:
        """None if it is still running at the deadline, or with none, after the time that dying may take."""
        seconds = KILL_SECONDS if deadline is None else max(deadline - time.monotonic(), 0)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def close(self) -> None:
        self._closed = True
        if self._leash:
            if self.alive:
                lifetime.kill_tree(self._process.pid)
            self._leash.release()
            self.exit_status()
        with contextlib.suppress(queue.Empty):
            self._batches.get_nowait()  # lets the reader finish
        if self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.close()


def output_of(command: Sequence[str], seconds: float) -> str:
    """What the command prints in that time; nothing if it can't be started."""
    lines: list[bytes] = []
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError), contextlib.closing(Program(command)) as program:
        while len(lines) < _MOST_LINES and (line := program.line(deadline)):
            lines.append(line)
    return decode_text(b"".join(lines))


def run_forked(work: Callable[[IO[bytes]], object]) -> tuple[int, bytes, str]:
    """For work that dies too often to import torch each time. Not on Windows.

    Returns the exit status, what the work wrote to its file, and the last that it printed.
    """
    with tempfile.TemporaryFile(buffering=0) as written, contextlib.closing(Log()) as log:
        parent = os.getpid()
        if not (child := os.fork()):
            for stream in (1, 2):
                os.dup2(log.file.fileno(), stream)
            lifetime.become_disposable(parent)
            try:
                work(written)
            except BaseException as error:
                os.write(2, f"{error}\n".encode())
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        written.seek(0)
        return status, written.read(), log.tail(2000)
