"""Finds cells from whatever name the reader has: OpInfo's, torch's, or ATen's inside a warning."""

import re
from collections.abc import Callable, Sequence

from pytest_amdgpu.matrix.document import Cell


def aten_names(text: str) -> list[str]:
    found = re.findall(r"aten(?:::|\.)(\w+(?:\.\w+)?)", text)
    return list(dict.fromkeys(f"aten::{name.removesuffix('.default')}" for name in found))


def names_in(query: str) -> list[str]:
    """The ATen names in a text; failing that, the text as an OpInfo name."""
    name = query.strip().strip("'\"`").partition("(")[0].removeprefix("torch.").removeprefix("Tensor.")
    return aten_names(query) or [re.sub(r"^F\.", "nn.functional.", name)]


def aten_spellings(name: str) -> list[str]:
    """What ATen may call one of `names_in`, the closest first: `linalg.norm` is `aten::linalg_norm`, not `norm`."""
    if name.startswith("aten::"):
        return [name]
    name = re.sub(r"^(nn\.functional|nn)\.", "", name)
    parts = name.lower().split(".")
    # The last parts of an OpInfo name may be its variant.
    return [f"aten::{name}", *(f"aten::{'_'.join(parts[:count])}" for count in range(len(parts), 0, -1))]


def without_overload(name: str) -> str:
    return name.partition(".")[0]


def reached(cell: Cell) -> list[str]:
    return [op.lower() for op in (*cell.aten_ops, *cell.fallback_ops)]


def falls_back_in(name: str, cell: Cell) -> bool:
    """Whether this very ATen overload, or any overload of this ATen op, ran on the CPU."""
    return any(name.lower() in (op.lower(), without_overload(op).lower()) for op in cell.fallback_ops)


def find(name: str, cells: Sequence[Cell]) -> list[Cell]:
    """The closest reading of one of `names_in` that finds anything. The op's own cells come first."""
    wanted = name.lower()
    op = without_overload(wanted).removeprefix("aten::")

    def is_own(cell: Cell) -> bool:
        return without_overload(cell.name.lower().removeprefix("nn.functional.")) == op

    readings: list[Callable[[Cell], bool]] = [
        lambda cell: cell.name == name or cell.name.startswith(f"{name}."),  # `T` and `t` are two ops
        lambda cell: f".{wanted}." in f".{cell.name.lower()}.",
        lambda cell: "." in wanted and f"aten::{wanted.removeprefix('aten::')}" in reached(cell),
    ]
    if wanted.startswith("aten::") or "." not in wanted:
        # A cell that failed early may have recorded no ATen op, so its own name counts too.
        readings.append(lambda cell: is_own(cell) or f"aten::{op}" in map(without_overload, reached(cell)))
    for reading in readings:
        if found := [cell for cell in cells if reading(cell)]:
            return sorted(found, key=lambda cell: (not is_own(cell), cell.suite != "ops", cell.suite, cell.name))
    return []
