"""New calls of each op, with sizes, arguments, layouts, values and settings drawn in combination."""

import itertools
import math
import os
import random
from collections.abc import Iterator

import pytest

from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import CellKey, Phase
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe
from pytest_amdgpu.suites.search import suite
from pytest_amdgpu.suites.search.sources import GENERATORS

_IN_ORDER = ("float32", "float16", "bfloat16", "float64", "int64", "bool")
_NOT_VARIED = ("random", "creation", "optimizer", "recurrent", "vision")
"""Categories whose inputs are not data, or must agree with one another in ways that a variation would break."""
_FLOATS_ONLY = ("convolution", "matmul", "pooling", "resampling")
"""GPUs have no integer kernels for most of these."""
_OTHER_CELLS = {"quick": 20, "standard": 200}
"""How many cells of the ops without a generator a seed picks, unless ops are named."""
_WEIGHTS = {"convolution": 4, "matmul": 4, "attention": 12}
_CHAINS_WEIGHT, _OTHERS_WEIGHT = 8, 0.5


def recipes(choices: Choices) -> Iterator[Recipe]:
    others = [name for name, listing in catalogue().items() if listing.category not in _NOT_VARIED]
    sampled = list(_cells([name for name in others if name not in GENERATORS]))
    if not choices.names_cells and choices.depth in _OTHER_CELLS:
        sampled = random.Random(choices.seed).sample(sampled, _OTHER_CELLS[choices.depth])
    yield from _cells(list(GENERATORS))
    yield from sampled
    for dtype in ("int64", "float32", "float16", "bfloat16"):
        yield Recipe(suite.CHAINS, dtype, "forward")
        yield from [Recipe(suite.CHAINS, dtype, "backward")] * (dtype != "int64")


def _cells(names: list[str]) -> Iterator[Recipe]:
    phases: tuple[Phase, ...] = ("forward", "backward")
    for dtype, name, phase in itertools.product(_IN_ORDER, names, phases):
        listing = catalogue()[name]
        if dtype in getattr(listing, phase) and ("float" in dtype or listing.category not in _FLOATS_ONLY):
            yield Recipe(name, dtype, phase)


def _weight(key: CellKey) -> float:
    """A cell's claim on the budget. The libraries' ops have the most kernels to choose among."""
    if key.name == suite.CHAINS:
        return _CHAINS_WEIGHT
    return _WEIGHTS.get(catalogue()[key.name].category, 1) if key.name in GENERATORS else _OTHERS_WEIGHT


@pytest.fixture(scope="module")
def shares(request: pytest.FixtureRequest) -> dict[CellKey, float]:
    """For each cell, its share of the time that is left when its turn comes."""
    cells = (getattr(item, "callspec", None) for item in request.session.items if item.path == request.path)
    workers, to_come, found = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")), 0.0, {}
    for key in reversed([call.params["cell"].key for call in cells if call]):
        to_come += _weight(key)
        found[key] = min(workers * _weight(key) / to_come, 1)
    return found


def test_search(cell: PlannedCell, shares: dict[CellKey, float]) -> None:
    device, choices = cell.device(), cell.choices
    left = cell.seconds_left()
    seconds = left if left == math.inf else left * shares[cell.key]
    cell.report(suite.measure(cell.key, device, suite.Request(choices.seed, choices.depth, seconds, choices.report)))
