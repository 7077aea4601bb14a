"""The calls that real models, or a user's program, were recorded to make, against the CPU."""

from collections.abc import Iterator

from pytest_amdgpu.suites.calls import suite
from pytest_amdgpu.suites.calls.cells import cells_of, chosen
from pytest_amdgpu.suites.kernels.call_limits import screen
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe


def recipes(choices: Choices) -> Iterator[Recipe]:
    for key, calls in cells_of(choices.calls).items():
        if choices.calls or chosen(calls, choices.depth):
            yield Recipe(*key)


def test_calls(cell: PlannedCell) -> None:
    cell.report(suite.measure(cell.key, cell.device(), cell.choices.depth, cell.choices.calls, screen))
