"""Reads back what this process writes to its stderr, native code included, while all of it still arrives.

Where stderr is a file, as in a worker and under pytest's capture, the file is read. A terminal or a pipe can't be, so
it gets a relay: this file, run as a script. A thread would not do, since it would take an abort's last words with it.
"""

import atexit
import os
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

Read = Callable[[], bytes]
"""Returns what has been written since it was last called."""

_LOG_BYTES = 1 << 20
_QUESTION = b"\0pytest-amdgpu: what has passed?\0"
_MORE_THAN_A_PIPE_HOLDS = 2 << 20
_MOST_KEPT_BYTES = 64 << 20
_is_scratch = False


def claim() -> None:
    """Says that this process's stderr is a log of ours, which may be emptied when it has grown large."""
    global _is_scratch
    _is_scratch = True


@contextmanager
def reading_back(may_relay: bool) -> Iterator[Read | None]:
    """Yields a function that reads this process's new output on stderr, or None if that can't be read."""
    with ExitStack() as undo:
        read = None
        with suppress(OSError):  # it is closed, or no process can be started
            original = os.dup(2)
            undo.callback(os.close, original)
            if _is_readable_file(original):
                read = _FileTail(original).read
            elif may_relay:
                relay = _relay_to(original)
                os.dup2(relay.descriptor, 2)
                undo.callback(os.dup2, original, 2)
                read = relay.read
                read()  # what passed before the block
        yield read


def _is_readable_file(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    with suppress(OSError):  # a shell's `2>` opens it for writing only
        return stat.S_ISREG(status.st_mode) and not _read_at(descriptor, status.st_size, 1)
    return False


def _read_at(descriptor: int, start: int, size: int) -> bytes:
    if sys.platform == "win32":
        os.lseek(descriptor, start, os.SEEK_SET)
        return os.read(descriptor, size)
    return os.pread(descriptor, size, start)


class _FileTail:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._position = descriptor, os.fstat(descriptor).st_size

    def read(self) -> bytes:
        size = os.fstat(self._descriptor).st_size
        start = self._position if self._position <= size else 0  # its owner may have emptied it
        written = _read_at(self._descriptor, start, size - start) if size > start else b""
        self._position = size
        if _is_scratch and size > _LOG_BYTES:
            os.ftruncate(self._descriptor, 0)
            self._position = os.lseek(self._descriptor, 0, os.SEEK_SET)
        return written


class _Relay:
    """It lasts until its last writer has gone, since a process that starts within a block may outlive the block."""

    def __init__(self, destination: int) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=destination,
            # Ctrl-C's traceback has to pass through it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self.process.stdin
        assert self.process.stdout
        self.descriptor, self._answers = self.process.stdin.fileno(), self.process.stdout
        atexit.register(self._close)

    def _close(self) -> None:
        with suppress(subprocess.TimeoutExpired):  # a process that we started may still write to it
            self.process.communicate(timeout=1)

    def read(self) -> bytes:
        with suppress(BrokenPipeError):
            os.write(self.descriptor, _QUESTION)
        return self._answers.read(int(self._answers.readline() or 0))


_relays: dict[tuple[int, int, int], _Relay] = {}


def _relay_to(destination: int) -> _Relay:
    status = os.fstat(destination)
    key = os.getpid(), status.st_dev, status.st_ino
    if key not in _relays or _relays[key].process.poll() is not None:
        _relays[key] = _Relay(destination)
    return _relays[key]


def _pass_on() -> None:
    """The relay's own work: copies its input to stderr, and answers each question with what it has copied."""
    passed = bytearray()
    while data := os.read(0, _MORE_THAN_A_PIPE_HOLDS):  # so that no question is cut in two
        for number, part in enumerate(data.split(_QUESTION)):
            if number:
                sys.stdout.buffer.write(b"%d\n%s" % (len(passed), passed))
                sys.stdout.buffer.flush()
                passed.clear()
            sys.stderr.buffer.write(part)
            sys.stderr.buffer.flush()
            passed += part
            del passed[:-_MOST_KEPT_BYTES]


if __name__ == "__main__":
    _pass_on()
