"""Totals and findings, as pure functions of a matrix."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_amdgpu.matrix.causes import BY_CODE, OPEN_ENDED, Cause
from pytest_amdgpu.matrix.document import WORST_FIRST, Cell, Culprit, Evidence, Problem, Status, worst
from pytest_amdgpu.matrix.known_faults import KNOWN_FAULTS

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
    origin: Culprit = "device"
    known_fault: str = ""
    code: str = ""
    """Empty where it takes the words to tell this cause from others."""

    @property
    def link(self) -> str:
        return KNOWN_FAULTS[self.known_fault].link if self.known_fault in KNOWN_FAULTS else ""


def count_statuses(cells: Iterable[Cell]) -> dict[Status, int]:
    counts = Counter(cell.status for cell in cells)
    return {status: counts[status] for status in sorted(counts, key=lambda s: (s != "pass", WORST_FIRST.index(s)))}


def findings(cells: Iterable[Cell]) -> list[Finding]:
    """Problems grouped by cause, the widest first. The cause of a known fault of PyTorch's is its sentence."""
    groups: dict[tuple[str, ...], list[tuple[Cell, Problem]]] = defaultdict(list)
    for cell in cells:
        for problem in cell.problems:
            is_known = problem.origin == "pytorch"
            groups[(problem.known_fault,) if is_known else (problem.status, headline(problem))].append((cell, problem))
    found = map(_finding, groups.values())
    return sorted(found, key=lambda finding: (-len(finding.cell_ids), WORST_FIRST.index(finding.status), finding.cause))


def _finding(group: list[tuple[Cell, Problem]]) -> Finding:
    first = group[0][1]
    fault = KNOWN_FAULTS.get(first.known_fault)
    kinds = Counter(kind_label(problem.family, problem.kind) for _, problem in group)
    return Finding(
        worst(problem.status for _, problem in group),
        fault.summary if fault else headline(first),
        tuple(kind for kind, _ in kinds.most_common()),
        tuple(dict.fromkeys(cell.id for cell, _ in group)),
        first.origin,
        first.known_fault,
        first.code if _sole_cause(first) else "",
    )


def headline(problem: Problem) -> str:
    """The same for one cause, whichever release worded the problem."""
    cause = _sole_cause(problem)
    return cause.value if cause else problem.cause


def _sole_cause(problem: Problem) -> Cause | None:
    cause = BY_CODE.get(problem.code)
    return None if cause in OPEN_ENDED else cause


def by_origin(found: Sequence[Finding]) -> tuple[list[Finding], list[Finding]]:
    """The device's, and PyTorch's."""
    return [f for f in found if f.origin == "device"], [f for f in found if f.origin == "pytorch"]


def kind_label(family: str, kind: str) -> str:
    return ": ".join(filter(None, [family, kind]))


def script_path(cell: Cell) -> str:
    """Where a cell's script is saved, relative to the report folder."""
    # Capitals are marked because Windows would take the scripts of `T` and `t` for one file.
    name = re.sub(r"^[A-Z]", lambda capital: f"{capital[0]}_", cell.name)
    return "repro/" + re.sub(r"[^\w.-]", "_", f"{cell.suite}-{name}-{cell.dtype}-{cell.phase}") + ".py"
