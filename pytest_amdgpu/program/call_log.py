"""Keeps on the disk which call each thread of a process is making, so that a death or a hang can name it."""

import contextlib
import mmap
from pathlib import Path

import msgspec

from pytest_amdgpu.numerics.call import Call

SLOTS = 1024
"""One for each thread. Beyond that, threads share them."""


class LoggedCall(msgspec.Struct, frozen=True):
    """A call, and where it was first made."""

    call: Call
    place: str
    module: str
    is_exact: bool

    def __str__(self) -> str:
        return f"{'' if self.is_exact else 'one like '}{self.call}{f' in {self.module}' if self.module else ''}"


class CallLog:
    """The writing side. To mark a call as running, put its number in the thread's slot of `running`."""

    def __init__(self, folder: Path, pid: int) -> None:
        self._calls = _calls_file(folder, pid).open("wb", buffering=0)
        self.count = 0
        with _slots_file(folder, pid).open("w+b") as file:
            file.truncate(4 * SLOTS)
            self.running = memoryview(mmap.mmap(file.fileno(), 0)).cast("i")

    def add(self, call: LoggedCall) -> int:
        """Returns its number."""
        with contextlib.suppress(OSError):  # a daemon closes every file
            self._calls.write(msgspec.json.encode(call) + b"\n")
        self.count += 1
        return self.count


def running_calls(folder: Path, pid: int) -> list[LoggedCall]:
    """What a process is doing, or was doing when it died."""
    try:
        numbers = [number for number in memoryview(_slots_file(folder, pid).read_bytes()).cast("i") if number]
        lines = _calls_file(folder, pid).read_bytes().splitlines() if numbers else []
        return [msgspec.json.decode(lines[number - 1], type=LoggedCall) for number in numbers]
    except (OSError, IndexError, msgspec.DecodeError):  # it has made no call, or its disk was full
        return []


def _calls_file(folder: Path, pid: int) -> Path:
    return folder / f"calls-{pid}.jsonl"


def _slots_file(folder: Path, pid: int) -> Path:
    return folder / f"running-{pid}"
