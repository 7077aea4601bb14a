"""Totals, and the names of a matrix's parts."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_amdgpu.results.causes import BY_CODE, OPEN_ENDED
from pytest_amdgpu.results.document import WORST_FIRST, Cell, Evidence, Problem, Status

CAVEATS: dict[Evidence, str] = {
    "other-hardware": "Not AMD hardware: measured on another vendor's GPU.",
    "software": "Not AMD hardware: measured on a CPU or a software adapter.",
    "simulated": "Not AMD hardware: measured on a simulated device.",
    "predicted": "Not AMD hardware: predicted from a profile, not measured.",
    "unknown": "Not known to be AMD hardware: the backend does not say what its device is.",
}


def count_statuses(cells: Iterable[Cell]) -> dict[Status, int]:
    """Totals cells by status: the passes first, and then from the worst."""
    counts = Counter(cell.status for cell in cells)
    return {status: counts[status] for status in sorted(counts, key=lambda s: (s != "pass", WORST_FIRST.index(s)))}


def cause_in_words(problem: Problem) -> str:
    """The same for one cause, whichever release worded the problem."""
    cause = BY_CODE.get(problem.code)
    return cause.value if cause and cause not in OPEN_ENDED else problem.cause


def kind_label(family: str, kind: str) -> str:
    """Names a kind of case as reports and baselines do: `family: kind`."""
    return ": ".join(filter(None, [family, kind]))


def first_few(texts: Sequence[str], most: int = 4) -> str:
    """Joins the first of some texts, and counts the rest."""
    return "; ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def script_path(cell: Cell) -> str:
    """Where a cell's script is saved, relative to the report folder."""
    # Capitals are marked because Windows would take the scripts of `T` and `t` for one file.
    name = re.sub(r"^[A-Z]", lambda capital: f"{capital[0]}_", cell.name)
    return "repro/" + re.sub(r"[^\w.-]", "_", f"{cell.suite}-{name}-{cell.dtype}-{cell.phase}") + ".py"
