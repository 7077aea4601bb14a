"""Every op, in every dtype that applies, forward and backward, against the CPU."""

from collections.abc import Iterator

from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.suites.ops.suite import measure
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe


def recipes(choices: Choices) -> Iterator[Recipe]:
    for name, listing in catalogue().items():
        if listing.source == "opinfo" or choices.families != ("opinfo",):
            # An op with no dtype still gets a cell, which says why.
            yield from (Recipe(name, dtype, "forward") for dtype in listing.forward or ["float32"])
            yield from (Recipe(name, dtype, "backward") for dtype in listing.backward)


def test_op(cell: PlannedCell) -> None:
    cell.report(measure(cell.key, cell.device(), cell.choices.depth, cell.choices.families))
