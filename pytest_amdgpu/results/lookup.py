"""Finds cells from whatever name the reader has: OpInfo's, torch's, a layer's, or ATen's inside a warning."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.fallbacks import ops_on_cpu
from pytest_amdgpu.results.spellings import DTYPE_WORDS, PHASE_WORDS, catalogue_name, without_namespace


class Query(NamedTuple):
    """The ops that the user asks about, and the dtypes and phases that narrow the question."""

    names: list[str]
    dtypes: tuple[str, ...]
    phases: tuple[str, ...]

    def admits(self, cell: Cell) -> bool:
        return (not self.dtypes or cell.dtype in self.dtypes) and (not self.phases or cell.phase in self.phases)


def aten_names(text: str) -> list[str]:
    """Finds the aten ops that a text mentions, as `aten::name.overload`."""
    found = re.findall(r"aten(?:::|\.)(\w+(?:\.\w+)?)", text)
    return list(dict.fromkeys(f"aten::{name.removesuffix('.default')}" for name in found))


def read_query(text: str) -> Query:
    """Parses what the user typed: ATen names, or else ops and layers, with any dtypes and phases."""
    words = [word.strip("'\"`") for word in re.sub(r"\(.*?(\)|$)", " ", text).replace(",", " ").split()]
    # `half` and `gradient` are ops too.
    named = [word for word in words if not is_qualifier(word)] or words[:1]
    qualifiers = [_plain(word) for word in words if word not in named]
    if aten := aten_names(text):
        is_a_message = not all(map(aten_names, named))
        names, qualifiers = aten, [] if is_a_message else qualifiers
    elif "::" in text or "[" in text:  # a test's name, which may hold anything
        names, qualifiers = [text.strip()], []
    else:
        phrase = catalogue_name(" ".join(named)) if len(named) > 1 else ""
        names = [phrase] if phrase else [_op_name(word) for word in named if word]
    dtypes, phases = (
        tuple(dict.fromkeys(table[word] for word in qualifiers if word in table))
        for table in (DTYPE_WORDS, PHASE_WORDS)
    )
    return Query(names, dtypes, phases)


def is_qualifier(word: str) -> bool:
    """Whether a word names a dtype or a phase."""
    return _plain(word) in DTYPE_WORDS or _plain(word) in PHASE_WORDS


def _plain(word: str) -> str:
    return word.lower().removeprefix("torch.")


def _op_name(word: str) -> str:
    name = re.sub(r"^F\.", "nn.functional.", word.removeprefix("torch.").removeprefix("Tensor."))
    is_an_ops_own = name.islower() and "_" in name[0] + name[-1]  # `add_` and `_softmax` are not `add` and `softmax`
    return name if is_an_ops_own or is_in_catalogue(name) else catalogue_name(name) or name


def is_in_catalogue(name: str) -> bool:
    """Whether the catalogue has this name, as an op's whole name or as a part of it between dots."""
    return any(f".{name}.".lower() in f".{listed}.".lower() for listed in catalogue())


def aten_spellings(name: str) -> list[str]:
    """What ATen may call a query's name, the closest first: `linalg.norm` is `aten::linalg_norm`, not `norm`."""
    if name.startswith("aten::"):
        return [name]
    name = without_namespace(name)
    parts = name.lower().split(".")
    # The last parts of an OpInfo name may be its variant.
    return [f"aten::{name}", *(f"aten::{'_'.join(parts[:count])}" for count in range(len(parts), 0, -1))]


def without_overload(name: str) -> str:
    """Shortens `aten::add.Tensor` to `aten::add`."""
    return name.partition(".")[0]


def reached(cell: Cell) -> list[str]:
    """Lists the aten ops that a cell ran, on the device or the CPU, in lower case."""
    return [op.lower() for op in (*cell.aten_ops, *cell.fallback_ops)]


def falls_back_in(name: str, cell: Cell) -> bool:
    """Whether this very ATen overload, or any overload of this ATen op, ran on the CPU."""
    return any(name.lower() in (op.lower(), without_overload(op).lower()) for op in ops_on_cpu(cell))


def find(name: str, cells: Sequence[Cell]) -> list[Cell]:
    """The closest reading of a query's name that finds anything. The op's own cells come first."""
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
            return sorted(
                found, key=lambda cell: (not is_own(cell), not cell.traits.is_catalogue, cell.suite, cell.name)
            )
    return []
