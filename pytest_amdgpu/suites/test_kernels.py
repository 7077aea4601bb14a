"""Single ops at the shapes of real models: whether they are right, and whether they are far too slow."""

from collections.abc import Iterator

from pytest_amdgpu.suites.kernels import suite
from pytest_amdgpu.suites.kernels.layers import DTYPES, layers
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe


def recipes(choices: Choices) -> Iterator[Recipe]:
    for name, layer in layers().items():
        for dtype in DTYPES if layer.quick or not choices.small else ():
            yield Recipe(name, dtype, "forward")
            if layer.trained or choices.depth == "full":
                yield Recipe(name, dtype, "backward")


def test_kernels(cell: PlannedCell) -> None:
    cell.report(suite.measure(cell.key, cell.device(), cell.choices.depth, cell.is_timed_alone))
