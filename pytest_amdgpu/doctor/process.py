"""Runs programs that may crash, hang or print without end."""

import contextlib
import os
import queue
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from types import TracebackType

from pytest_amdgpu.base import lifetime
from pytest_amdgpu.base.files import decode_text

_POLL_SECONDS, _KILL_SECONDS = 0.1, 5
_LINE_BYTES, _QUEUED_LINES, _MOST_LINES = 1 << 16, 1000, 2000


class Program:
    """Its two output streams share one pipe, so no file is written and the order of the lines is kept."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(variables or {})},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._leash = lifetime.Leash(self._process.pid)
        self._lines: queue.Queue[bytes] = queue.Queue(_QUEUED_LINES)
        self._wanted = True
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            line = b"start"
            while line and self._wanted:
                self._lines.put(line := pipe.readline(_LINE_BYTES))

    def line(self, deadline: float) -> bytes:
        """The next line, or b"" at the end of the output or at the deadline."""
        while time.monotonic() < deadline:
            ended = self._process.poll() is not None
            try:
                return self._lines.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if ended:  # something that it started still holds the pipe
                    break
        return b""

    def exit_status(self, deadline: float) -> int | None:
        """None if it is still running at the deadline."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(max(deadline - time.monotonic(), 0))
        return None

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._wanted = False
        if self._process.poll() is None:
            lifetime.kill_tree(self._process.pid)
        self._leash.release()
        self.exit_status(time.monotonic() + _KILL_SECONDS)  # one that is stuck in a driver may never die
        with contextlib.suppress(queue.Empty):
            self._lines.get_nowait()  # lets the reader finish


def output_of(command: Sequence[str], seconds: float) -> str:
    """What the command prints in that time; nothing if it can't be started."""
    lines: list[bytes] = []
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError), Program(command) as program:
        while len(lines) < _MOST_LINES and (line := program.line(deadline)):
            lines.append(line)
    return decode_text(b"".join(lines))
