"""The parent's end of one child process: its pipes, its log and its death."""

import contextlib
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence

import msgspec

from pytest_amdgpu.base import lifetime
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.worker.messages import Died, Event, Garbled, Request

# The child sees the modules that pytest sees, and not whatever lies in the current folder.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[3:]; from {} import main; main()"
_POLL_SECONDS = 0.2
_MOST_STRAY_LINES = 1000
_LOG_LIMIT = _LONGEST_MESSAGE = 64 << 20
_TAIL_BYTES, _TAIL_LINES = 16_000, 30
_OUR_OWN_FRAMES = re.compile(
    r'^Extension modules: |^  File "(<string>|.*(pytest_amdgpu.(worker|ops|session)|_pytest|pluggy).)'
)
KILL_SECONDS = 10
"""A process that is stuck in a driver may never die, so nothing waits for it for longer."""


class ChildProcess:
    def __init__(self, module: str, preload: Sequence[str] = (), variables: Mapping[str, str] | None = None) -> None:
        """Runs the `main` of a module."""
        try:
            # A file, since a pipe would need draining for the child to read its own native output.
            self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP.format(module), str(os.getpid()), ",".join(preload), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=0,
                env={**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace", **(variables or {})},
                # Ctrl-C is for pytest, which then ends the child. Otherwise it would look like a crash.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise SetupError(f"cannot start a process: {error}. Free some memory, or temporary disk space.") from None
        self._leash = lifetime.Leash(self._process.pid)
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
        threading.Thread(target=self._read, name="amdgpu-worker-reader", daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe, open(pipe.fileno(), "rb", closefd=False) as lines:
            while line := lines.readline(_LONGEST_MESSAGE):
                if line.strip():
                    self._lines.put(line)
        self._lines.put(None)

    def send(self, request: Request) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # the next `receive` reports the death
            data = memoryview(request.line())
            while data:
                data = data[self._process.stdin.write(data) :]

    def receive(self, seconds: float) -> Event | None:
        """The next event, or None if there is none in time."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            ended = not self.alive
            try:
                line = self._lines.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if ended:  # something that the child started still holds the pipe
                    return Died(self._process.returncode)
                if os.fstat(self._log.fileno()).st_size > _LOG_LIMIT:
                    self.clear_log()
                continue
            if line is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return Died(self._process.wait(KILL_SECONDS))
                return Garbled("the end of the pipe")
            try:
                return self._decoder.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError):
                return Garbled(repr(line[:80]))
        return None

    def first_message(self, seconds: float) -> Event | None:
        """sitecustomize and the like may print a few lines before the child owns its pipe."""
        for _ in range(_MOST_STRAY_LINES):
            if not isinstance(event := self.receive(seconds), Garbled):
                break
        return event

    def clear_log(self) -> None:
        self._log.truncate(0)
        self._log.seek(0)

    def log_tail(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        self._log.seek(max(0, size - _TAIL_BYTES))
        lines = self._log.read().decode(errors="replace").replace("\0", "").splitlines()
        telling = [line[:400] for line in lines if line.strip() and not _OUR_OWN_FRAMES.search(line)]
        return "\n".join(telling[-_TAIL_LINES:]).removesuffix("\nStack (most recent call first):")

    def end(self) -> None:
        if self.alive:
            lifetime.kill_tree(self._process.pid)
        self._leash.release()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_SECONDS)
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._log.close()
