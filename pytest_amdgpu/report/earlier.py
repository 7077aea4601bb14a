"""Keeps the reports that a narrower run would replace."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.matrix.document import Matrix
from pytest_amdgpu.matrix.storage import MATRIX_JSON, read_matrix
from pytest_amdgpu.report.folder import JOURNAL, MATRIX_HTML, SCRIPTS

EARLIER = "earlier"
MOST_KEPT = 5
_OUR_NAME = re.compile(r"\d{4}-\d\d-\d\d-\d{6}(-\d+)?")


class EarlierReports:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.moved_to: Path | None = None

    def make_way_for(self, matrix: Matrix) -> None:
        """Moves the folder's report away if it holds anything that `matrix` lacks."""
        if not (self._folder / MATRIX_JSON).exists():
            return
        with contextlib.suppress(SetupError):  # what can't be read can't be known to be replaceable
            if _covers(matrix, read_matrix(self._folder)):
                return
        self.move([MATRIX_HTML, SCRIPTS, MATRIX_JSON])

    def move(self, names: Iterable[str]) -> None:
        """All of them or none, so that a report is never split."""
        try:
            with contextlib.ExitStack() as undo:
                if (target := self.moved_to) is None:
                    target = self._new_place()
                    undo.callback(target.rmdir)
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        (self._folder / name).rename(target / name)
                        undo.callback((target / name).rename, self._folder / name)
                undo.pop_all()
        except OSError as error:
            raise SetupError(
                f"cannot move the earlier report in {self._folder} out of the way: {error.strerror}. Free some space, "
                "close any program that has the report open, or choose another folder."
            ) from None
        self.moved_to = target
        others = [path for path in self.moved_to.parent.iterdir() if _OUR_NAME.fullmatch(path.name)]
        others.remove(self.moved_to)
        if len(others) >= MOST_KEPT:
            others.sort(key=lambda place: (_fullness(place), place.name), reverse=True)
            for place in others[MOST_KEPT - 1 :]:
                shutil.rmtree(place, ignore_errors=True)

    def _new_place(self) -> Path:
        place = first = self._folder / EARLIER / time.strftime("%Y-%m-%d-%H%M%S")
        number = 1
        while os.path.lexists(place):
            number += 1
            place = first.with_name(f"{first.name}-{number}")
        place.mkdir(parents=True)
        return place


def _cases_by_cell(matrix: Matrix) -> dict[str, int]:
    return {cell.id: sum(cell.cases.values()) for cell in matrix.cells if cell.status != "not_run"}


def _covers(new: Matrix, old: Matrix) -> bool:
    """The same cells at less depth, or with fewer families, are narrower too."""
    now, then = _cases_by_cell(new), _cases_by_cell(old)
    if not then.keys() <= now.keys():
        return False
    is_alike = (new.run.depth, new.run.families) == (old.run.depth, old.run.families)
    return is_alike or all(now[cell_id] >= cases for cell_id, cases in then.items())


def _fullness(place: Path) -> tuple[int, int]:
    """Its cells, and then its cases."""
    fullness = 0, 0
    with contextlib.suppress(SetupError):
        cases = _cases_by_cell(read_matrix(place))
        fullness = len(cases), sum(cases.values())
    with contextlib.suppress(OSError):  # of a run that was killed, with two lines for each cell
        fullness = max(fullness, ((place / JOURNAL).read_bytes().count(b"\n") // 2, 0))
    return fullness
