"""Keeps the reports that a new one would replace, for as long as they hold the last copy of a measurement."""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.report import own_files
from pytest_amdgpu.report.own_files import EARLIER, JOURNAL, MATRIX_HTML, SCRIPTS
from pytest_amdgpu.results.document import Cell, Matrix
from pytest_amdgpu.results.merge import conditions_of
from pytest_amdgpu.results.storage import MATRIX_JSON

Measurements = Counter[tuple[str, ...]]
"""How much was measured of each thing. `a <= b` says that b has all of a, and `a | b` is what the two have."""

_DEPTHS = {"quick": 1, "standard": 2, "full": 3}
_AMOUNTS_OF_WORK = ("steps", "ops_checked")


def measurements(matrix: Matrix) -> Measurements:
    """A cell is another measurement under other conditions, or with another result: a crash may never recur."""
    conditions = conditions_of(matrix.environment, matrix.run)
    del conditions["--amd-depth"], conditions["--amd-cases"]  # these only say how much
    setting = repr((sorted(conditions.items()), matrix.environment.device, matrix.evidence, matrix.run.arguments))
    return Counter(
        {
            (setting, cell.id, cell.status, cell.placement, *what): amount
            for cell in matrix.cells
            if cell.status != "not_run"
            for what, amount in _amounts(cell, matrix.run.depth)
        }
    )


def _amounts(cell: Cell, depth: str) -> Iterator[tuple[tuple[str, ...], int]]:
    yield ("depth",), _DEPTHS.get(depth, 1)
    yield ("cases",), sum(cell.cases.values())
    for family, counts in cell.families.items():
        yield ("family", family), sum(counts.values())
    for problem in cell.problems:
        yield ("problem", problem.family, problem.kind, problem.code), 1
    for name in _AMOUNTS_OF_WORK:
        if isinstance(amount := cell.metrics.get(name), int):
            yield (name,), amount


ALWAYS_KEPT = 5
_OUR_NAME = re.compile(r"\d{4}-\d\d-\d\d-\d{6}(-\d+)?")


class EarlierReports:
    """Moves a folder's report aside before a new one would overwrite results that it alone has."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.moved_to: Path | None = None

    def make_way_for(self, matrix: Matrix, name: str = MATRIX_JSON) -> None:
        """Moves the matrix of that name away, with its page and scripts, if it holds anything that `matrix` lacks."""
        path = self._folder / name
        if not own_files.is_matrix(path):
            return
        old = own_files.saved_matrix(path)  # what can't be read can't be known to be replaceable
        if old is None or not measurements(old) <= measurements(matrix):
            self.move(_report_in(self._folder, old) if name == MATRIX_JSON else [name])

    def move(self, names: Iterable[str]) -> None:
        """All of them or none, so that a report is never split."""
        try:
            with contextlib.ExitStack() as undo:
                if (target := self.moved_to) is None:
                    target = self._new_place()
                    undo.callback(_remove_if_empty, target)
                for name in names:
                    (target / name).parent.mkdir(exist_ok=True)
                    (self._folder / name).rename(target / name)
                    undo.callback((target / name).rename, self._folder / name)
                undo.pop_all()
        except OSError as error:
            raise SetupError(
                f"cannot move the earlier report in {self._folder} out of the way: {error.strerror}. Free some space, "
                "close any program that has the report open, or choose another folder."
            ) from None
        self.moved_to = target

    def drop_journal(self) -> None:
        """For the journal that this run moved away, once all that it holds has been measured again."""
        if place := self.moved_to:
            with contextlib.suppress(OSError):
                (place / JOURNAL).unlink()
                place.rmdir()  # only if no report went with it
                self.moved_to = None
                place.parent.rmdir()

    def prune(self, saved: Matrix) -> None:
        """Beyond the newest few, deletes each report whose measurements are all in later ones."""
        if not self.moved_to:
            return
        with contextlib.suppress(OSError):
            found = self.moved_to.parent.glob(f"*/{MATRIX_JSON}")
            paths = [path for path in found if _OUR_NAME.fullmatch(path.parent.name) and not path.parent.is_symlink()]
            if len(paths) <= ALWAYS_KEPT:
                return
            later = measurements(saved)
            paths.sort(key=lambda path: (path.parent == self.moved_to, path.stat().st_mtime_ns), reverse=True)
            for age, path in enumerate(paths):
                if matrix := own_files.saved_matrix(path):
                    measured = measurements(matrix)
                    if age >= ALWAYS_KEPT and measured <= later:
                        _delete(path.parent, matrix)
                    later |= measured

    def _new_place(self) -> Path:
        place = first = self._folder / EARLIER / time.strftime("%Y-%m-%d-%H%M%S")
        number = 1
        while os.path.lexists(place):
            number += 1
            place = first.with_name(f"{first.name}-{number}")
        place.mkdir(parents=True)
        return place


def _report_in(folder: Path, matrix: Matrix | None) -> list[str]:
    page = [MATRIX_HTML] if own_files.is_page(folder / MATRIX_HTML) else []
    return [*page, *own_files.unchanged_scripts(folder, matrix), MATRIX_JSON]


def _delete(place: Path, matrix: Matrix) -> None:
    """Not if it has anything more, such as a journal or somebody's notes."""
    ours = [place / name for name in _report_in(place, matrix)]
    if set(place.rglob("*")) <= {*ours, place / SCRIPTS}:
        for path in ours:
            path.unlink()
        _remove_if_empty(place)


def _remove_if_empty(place: Path) -> None:
    for folder in (place / SCRIPTS, place):
        with contextlib.suppress(OSError):
            folder.rmdir()
