"""Carries results on pytest's own reports, as plain strings, so that xdist needs no other channel."""

from collections.abc import Generator

import msgspec
import pytest

from pytest_amdgpu.fixtures import DEVICE_FIXTURES
from pytest_amdgpu.markers import BACKEND_OF_MARKER
from pytest_amdgpu.matrix.document import Cell

_CELLS: pytest.StashKey[list[Cell]] = pytest.StashKey()
_DEVICE_MARKERS = frozenset({*BACKEND_OF_MARKER, "amd_requires"})


def attach_cell(item: pytest.Item, cell: Cell) -> None:
    item.stash.setdefault(_CELLS, []).append(cell)


def cells_on(report: pytest.TestReport) -> list[Cell]:
    text = getattr(report, "amd_cells", None)
    return msgspec.json.decode(text, type=list[Cell]) if text else []


def ran_on_device(report: pytest.TestReport) -> bool:
    return bool(getattr(report, "amd_ran_on_device", False))


class PayloadWriter:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when != "call":
            return report
        if cells := item.stash.get(_CELLS, None):
            del item.stash[_CELLS]
            ran = any(cell.status not in ("not_applicable", "not_run") for cell in cells)
            vars(report).update(amd_cells=msgspec.json.encode(cells).decode(), amd_ran_on_device=ran)
        elif _wants_device(item) and (not report.skipped or hasattr(report, "wasxfail")):
            vars(report).update(amd_ran_on_device=True)
        return report


def _wants_device(item: pytest.Item) -> bool:
    marked = any(mark.name in _DEVICE_MARKERS for mark in item.iter_markers())
    return marked or not DEVICE_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
