"""Totals and findings, as pure functions of a matrix."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pytest_amdgpu.matrix.document import WORST_FIRST, Cell, Evidence, Status

CAVEATS: dict[Evidence, str] = {
    "other-hardware": "Not AMD hardware: measured on another vendor's GPU.",
    "software": "Not AMD hardware: measured on a CPU or a software adapter.",
    "simulated": "Not AMD hardware: measured on a simulated device.",
    "predicted": "Not AMD hardware: predicted from a profile, not measured.",
    "unknown": "Not known to be AMD hardware: the backend does not say what its device is.",
}


@dataclass(frozen=True)
class Finding:
    """One cause, with every cell that it hits."""

    status: Status
    cause: str
    kinds: tuple[str, ...]
    cell_ids: tuple[str, ...]


def count_statuses(cells: Iterable[Cell]) -> dict[Status, int]:
    counts = Counter(cell.status for cell in cells)
    return {status: counts[status] for status in sorted(counts, key=lambda s: (s != "pass", WORST_FIRST.index(s)))}


def findings(cells: Iterable[Cell]) -> list[Finding]:
    """Problems grouped by cause, the widest first."""
    cell_ids: dict[tuple[Status, str], dict[str, None]] = defaultdict(dict)
    kinds: dict[tuple[Status, str], Counter[str]] = defaultdict(Counter)
    for cell in cells:
        for problem in cell.problems:
            key = (problem.status, problem.cause)
            cell_ids[key][cell.id] = None
            kinds[key][kind_label(problem.family, problem.kind)] += 1
    found = [
        Finding(*key, tuple(kind for kind, _ in kinds[key].most_common()), tuple(ids)) for key, ids in cell_ids.items()
    ]
    return sorted(found, key=lambda finding: (-len(finding.cell_ids), WORST_FIRST.index(finding.status), finding.cause))


def kind_label(family: str, kind: str) -> str:
    return f"{family}: {kind}" if kind else family


def script_path(cell: Cell) -> str:
    """Where a cell's script is saved, relative to the report folder."""
    # Capitals are marked because Windows would take the scripts of `T` and `t` for one file.
    name = re.sub(r"^[A-Z]", lambda capital: f"{capital[0]}_", cell.name)
    return "repro/" + re.sub(r"[^\w.-]", "_", f"{cell.suite}-{name}-{cell.dtype}-{cell.phase}") + ".py"
