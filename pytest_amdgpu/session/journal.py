"""Puts each result on the disk as it arrives, so that --amd-resume can finish a run that was cut off."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.running_case import STALL_SECONDS, Position, position_files, read_positions
from pytest_amdgpu.report.own_files import JOURNAL
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Cell, CellKey, Status
from pytest_amdgpu.results.outcomes import failure, to_cell


class _Record(msgspec.Struct, tag=True):
    pass


class Began(_Record):
    """A pytest process has started work. Any cell that was running before it was cut off."""

    conditions: dict[str, str]
    boot: str
    positions: list[Position] = []
    """Where the last process's workers were."""


class Learnt(_Record):
    conditions: dict[str, str]


class Planned(_Record):
    ids: set[str]


class Running(_Record):
    """The journal's record that a test has started."""

    id: str


class Ran(_Record):
    """The journal's record that a test has ended, with its result if it has one."""

    id: str
    cell: Cell | None = None


class Stopped(_Record):
    """The process ended in good order, so no cell is to blame."""


Record = Began | Learnt | Planned | Running | Ran | Stopped
_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


class LeftBehind(msgspec.Struct, frozen=True):
    """The conditions and the statuses in the journal of an earlier run that was cut off."""

    conditions: dict[str, str]
    statuses: dict[str, Status]

    def is_repeated_by(self, conditions: dict[str, str], cells: Iterable[Cell]) -> bool:
        statuses = {cell.id: cell.status for cell in cells}
        return conditions == self.conditions and self.statuses.items() <= statuses.items()


def _boot() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return str(round(psutil.boot_time()))


def _has_rebooted(then: str, now: str) -> bool:
    # Windows works its boot time out from the clock, which is adjusted now and then.
    return abs(int(then) - int(now)) > 30 if then.isdecimal() and now.isdecimal() else then != now


class Journal:
    """The file in the report folder to which results are appended, and from which a run is resumed."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL
        self.conditions: dict[str, str] = {}
        """What the results depend on."""
        self.trouble = ""
        self._file: BinaryIO | None = None
        self._positions, self._old_positions = read_positions(folder), _own_position_files(folder)
        self._is_resuming = False
        self._planned: set[str] = set()

    def resume(self) -> dict[str, Cell]:
        """The cells that need not, or must not, run again. Sets `conditions` to those of the earlier run."""
        records = self._read()
        self._is_resuming = bool(records)
        cells: dict[str, Cell] = {}
        running: set[str] = set()
        cuts: Counter[tuple[str, str]] = Counter()
        boot = ""
        for record in [*records, Began({}, _boot(), self._positions)]:
            if isinstance(record, Began):
                for cell_id in running:
                    if frozen := _blame(cell_id, record, _has_rebooted(boot, record.boot), cuts):
                        cells[cell_id] = frozen
                boot = record.boot
            if isinstance(record, Began | Learnt):
                self.conditions |= record.conditions
            if isinstance(record, Planned):
                self._planned |= record.ids
            elif isinstance(record, Running):
                running.add(record.id)
            elif isinstance(record, Ran):
                running.discard(record.id)
                cells.update({record.id: record.cell} if record.cell else {})
            elif not isinstance(record, Learnt):
                running.clear()
        self._planned |= cells.keys()
        return cells

    def left_behind(self) -> LeftBehind | None:
        """The results of a run that was cut off, which starting afresh would overwrite."""
        left = LeftBehind({}, {})
        for record in [] if self._is_resuming else self._read():
            if isinstance(record, Began | Learnt):
                left.conditions.update(record.conditions)
            elif isinstance(record, Ran) and record.cell:
                left.statuses[record.id] = record.cell.status
        return left if left.statuses else None

    def plan(self, cell_ids: set[str]) -> None:
        if not cell_ids <= self._planned:
            self.write(Planned(cell_ids))
        self._planned |= cell_ids

    def _read(self) -> list[Record]:
        records = []
        try:
            with self.path.open("rb") as lines:
                for line in lines:
                    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                        records.append(_DECODER.decode(line))  # a line that was cut short is measured again
        except FileNotFoundError:
            return []
        except OSError as error:
            raise SetupError(
                f"cannot read {self.path}: {error.strerror}. Leave --amd-resume out to start again."
            ) from None
        return records if records and isinstance(records[0], Began) else []

    def note_conditions(self, conditions: dict[str, str]) -> None:
        """Those of another host are known only once work has begun."""
        if self._file and conditions != self.conditions:
            self.write(Learnt(conditions))
        self.conditions = self.conditions | conditions

    def write(self, record: Record) -> None:
        if self.trouble:
            return
        try:
            if self._file is None:
                self._file = self.path.open("ab" if self._is_resuming else "wb", buffering=0)
                self._file.write(b"\n" + msgspec.json.encode(Began(self.conditions, _boot(), self._positions)) + b"\n")
                _remove(self._old_positions)
            self._file.write(msgspec.json.encode(record) + b"\n")
            if isinstance(record, Running):  # it has to outlast a frozen machine, and takes the last result with it
                os.fsync(self._file.fileno())
        except OSError as error:
            self.trouble = (
                f"cannot write {self.path}: {error.strerror}. The run went on, but could not have been resumed."
            )

    def close(self, saved: Iterable[str] | None) -> None:
        """`saved` has the cells of a run that came to its end. The journal of a wider run that it resumed stays."""
        finished = saved is not None and self._planned <= set(saved)
        if self._file:
            self.write(Stopped())
            self._file.close()
        if self._file or finished:
            _remove(_own_position_files(self.path.parent))
        if finished and (self._file or self._is_resuming):
            _remove([self.path])


def _own_position_files(folder: Path) -> list[Path]:
    own = []
    for path in position_files(folder):
        with contextlib.suppress(OSError):
            if re.search(r"-\d+$", path.name) and path.read_bytes().strip(b"\0")[:11] in (b"", b'{"cell_id":'):
                own.append(path)
    return own


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def _blame(cell_id: str, next_start: Began, rebooted: bool, cuts: Counter[tuple[str, str]]) -> Cell | None:
    """A process that is killed takes an innocent cell with it, so it needs more than that to be blamed."""
    key = CellKey.parse(cell_id)
    position = next((found for found in next_start.positions if found.cell_id == cell_id), Position(cell_id))
    cuts[cell_id, position.case] += 1
    during = f"during {position.case}" if position.case else "while this ran"
    if rebooted:
        outcome = failure(Cause.MACHINE_DOWN, "", "crash")
    elif position.stalled and key.traits.is_catalogue:  # a workload's step may rightly take that long
        words = f"The run was killed, over {STALL_SECONDS} s after its last progress,"
        outcome = failure(Cause.HUNG, "", "timeout", words)
    elif cuts[cell_id, position.case] > 1 and (position.case or key.traits.is_users):
        outcome = failure(Cause.CUT_OFF_TWICE, "", "crash")
    else:
        return None
    detail = f"{outcome.cause} {during}, so it was not tried again. To try it, run it without --amd-resume."
    outcome = msgspec.structs.replace(outcome, detail=detail)
    return to_cell(key, [outcome])
