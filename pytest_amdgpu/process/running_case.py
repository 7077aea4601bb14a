"""Notes on the disk which case is running, for the run that resumes this one if it is cut off."""

import contextlib
import os
from pathlib import Path

import msgspec

STALL_SECONDS = 3
_PREFIX = ".running-"
_RECORD_BYTES = 1024


class Position(msgspec.Struct):
    """The cell and the case that one process was running."""

    cell_id: str
    case: str = ""
    stalled: bool = False


class RunningCase:
    """One for each process that runs cells. Its file is small, and is overwritten in place."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._cell_id = ""

    def follow(self, folder: Path, cell_id: str) -> None:
        self._cell_id = cell_id
        if self._descriptor is None:
            with contextlib.suppress(OSError):
                self._descriptor = os.open(folder / f"{_PREFIX}{os.getpid()}", os.O_WRONLY | os.O_CREAT, 0o666)
        self.mark("")

    def mark(self, case: str, stalled: bool = False) -> None:
        if self._descriptor is not None:
            try:
                os.lseek(self._descriptor, 0, os.SEEK_SET)
                record = msgspec.json.encode(Position(self._cell_id, case[:200], stalled))
                os.write(self._descriptor, record.ljust(_RECORD_BYTES))
            except OSError:
                self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


RUNNING_CASE = RunningCase()


def read_positions(folder: Path) -> list[Position]:
    """Loads what each process of a run was last running, and leaves out any file that can't be read."""
    positions = []
    for path in position_files(folder):
        with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            positions.append(msgspec.json.decode(path.read_bytes(), type=Position))
    return positions


def position_files(folder: Path) -> list[Path]:
    """Lists the files in which a run's processes note what they are running."""
    return list(folder.glob(f"{_PREFIX}*"))
