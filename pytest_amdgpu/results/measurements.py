"""What a matrix has measured, to tell whether later ones have all of it, or whether it is the last copy."""

from collections import Counter
from collections.abc import Iterator

from pytest_amdgpu.results.document import Cell, Matrix
from pytest_amdgpu.results.merge import conditions_of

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
