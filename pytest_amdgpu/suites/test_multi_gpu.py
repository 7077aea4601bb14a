"""Several cards together: each computes, copies between them arrive, collectives are right, and DDP equals one card."""

from collections.abc import Iterator
from contextlib import closing

import pytest

from pytest_amdgpu.process.device import Device
from pytest_amdgpu.results.document import Cell, CellKey
from pytest_amdgpu.results.outcomes import to_cell
from pytest_amdgpu.suites.multi_gpu.ranks import Ranks
from pytest_amdgpu.suites.multi_gpu.tasks import InOneProcess
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe

COLLECTIVES = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
_FLOATS = ("float32", "float16", "bfloat16")


def recipes(choices: Choices) -> Iterator[Recipe]:
    for name in ("cards.compute", "cards.copy", *(f"collective.{name}" for name in COLLECTIVES)):
        for dtype in _FLOATS if name == "cards.compute" else (*_FLOATS, "int64"):
            yield Recipe(name, dtype, "forward")
    yield Recipe("ddp", "float32", "training")


@pytest.fixture(scope="module")
def ranks() -> Iterator[Ranks]:
    with closing(Ranks()) as group:
        yield group


def measure(key: CellKey, device: Device, ranks: Ranks) -> Cell:
    group, _, check = key.name.rpartition(".")
    if fatal := device.fatal_dtype(key.dtype):
        return to_cell(key, [fatal])
    if group != "cards":
        return to_cell(key, ranks.measure(device, check, key.dtype))
    result = device.supervisor.run(InOneProcess(check, key.dtype, device.detection.opened.info.index))
    if any("cards" in outcome.metrics for outcome in result.outcomes):  # it now holds memory on the other cards
        device.supervisor.worker.discard()
    return to_cell(key, result.outcomes, flaky=result.flaky)


def test_multi_gpu(cell: PlannedCell, ranks: Ranks) -> None:
    cell.report(measure(cell.key, cell.device(), ranks))
