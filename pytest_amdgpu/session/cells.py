"""What a suite file needs: its cells as parameters, the device, and a way to report a result."""

import re

import pytest

from pytest_amdgpu.fixtures import active_run
from pytest_amdgpu.matrix.document import FAILING, Cell, CellKey
from pytest_amdgpu.matrix.summary import script_path
from pytest_amdgpu.session.payload import attach_cell
from pytest_amdgpu.session.run import as_usage_error
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.worker.device import Device

_NODE_ID = re.compile(r"suites/test_(\w+)\.py::\w+\[(\1/.+/\w+/\w+)\]")


def parametrize(metafunc: pytest.Metafunc, suite: str) -> None:
    with as_usage_error():
        keys = [key for key in active_run(metafunc.config).planned if key.suite == suite]
    metafunc.parametrize("key", keys, ids=[key.id for key in keys])


def key_of(node_id: str) -> CellKey | None:
    """The cell that a test measures. An xdist controller sees nothing of a test but its id."""
    match = _NODE_ID.match(node_id)
    return CellKey.parse(match[2]) if match else None


def device_for_suites(request: pytest.FixtureRequest) -> tuple[Device, Settings]:
    run = active_run(request.config)
    return run.device_or_skip(None), run.settings


def report(request: pytest.FixtureRequest, cell: Cell) -> None:
    """Records a cell, and ends the test as its status demands."""
    attach_cell(request.node, cell)
    headline = cell.detail.partition("\n")[0]
    if cell.status == "not_applicable":
        pytest.skip(headline)
    if cell.status == "unsupported":
        pytest.xfail(headline)
    if cell.status in FAILING:
        folder = active_run(request.config).settings.report
        script = f"\nTo reproduce: python {folder / script_path(cell)}" if cell.script else ""
        pytest.fail(f"{cell.status}: {cell.detail}{script}", pytrace=False)
