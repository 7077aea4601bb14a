"""Judges cells against a baseline, and their speed against an earlier run's."""

from collections.abc import Iterable

import msgspec

from pytest_amdgpu.results.baseline import Entry
from pytest_amdgpu.results.coverage import Coverage
from pytest_amdgpu.results.document import FAILING, SKIPPED_AS_KNOWN, Cell, Environment, Matrix
from pytest_amdgpu.results.origins import only_pytorch_fails
from pytest_amdgpu.results.regressions import is_better, new_fallbacks, regression, without_cases
from pytest_amdgpu.results.speeds import rounds_of, slowdown_between
from pytest_amdgpu.results.summary import first_few, kind_label


class Speeds(msgspec.Struct, frozen=True):
    """The rounds' times in an earlier run, by cell."""

    device: str
    depth: str
    rounds: dict[str, list[float]]

    @classmethod
    def of(cls, matrix: Matrix) -> "Speeds":
        timed = {cell.id: rounds for cell in matrix.cells if (rounds := rounds_of(cell))}
        return cls(device_label(matrix.environment), matrix.run.depth, timed)


def device_label(environment: Environment) -> str:
    return f"{environment.device_name} ({environment.backend})"


class Gate(msgspec.Struct, frozen=True):
    """Decides which results fail a run, given its baseline and an earlier run's speeds."""

    name: str = ""
    """The baseline's file; empty if there is none."""
    entries: dict[str, Entry] = {}
    updating: bool = False
    speeds: Speeds | None = None
    strict: bool = False
    """Whether PyTorch's own known faults count against a cell."""
    newer: Coverage = Coverage()
    """What this release measures, and the baseline's writer could not."""

    def excuses(self, cell: Cell) -> bool:
        """Whether a failure is PyTorch's alone, and so expected. In a user's own test it never is."""
        return not self.strict and not cell.traits.is_users and only_pytorch_fails(cell)

    def regression(self, cell: Cell) -> str:
        """How a cell has got worse; "" if it has not."""
        if not self.name or SKIPPED_AS_KNOWN in cell.metrics:
            return ""
        if cell.status == "not_run":
            return "it was planned, and did not run"
        if self.updating:
            return ""
        entry = self.entries.get(cell.id)
        if entry is None and self.newer.includes_cell(cell):
            return ""
        changes = []
        if entry is None:
            fallbacks, gated = new_fallbacks("device", [], cell), self._without_newer_cases(cell)
            if gated.status in FAILING and not self.excuses(gated):
                changes.append(f"{gated.status}, and not in {self.name}")
        else:
            found = regression(entry, cell, self.newer.cases)
            fallbacks = list(found.fallbacks)
            if found.status:
                changes.append(f"{found.status}, where {self.name} has {' or '.join(entry.statuses)}")
            if found.problems:
                changes.append(f"{first_few(found.problems)}, not in {self.name}")
        if fallbacks:
            changes.append(f"new CPU fallback {', '.join(fallbacks)}, not in {self.name}")
        return "; ".join(changes)

    def _without_newer_cases(self, cell: Cell) -> Cell:
        entry = self.entries.get(cell.id)
        return without_cases(cell, self.newer.cases | entry.predates if entry else self.newer.cases)

    def novelty(self, cell: Cell) -> str:
        """What is wrong in a cell, or in some of its cases, that the baseline is too old to have."""
        if not self.name or self.updating:
            return ""
        if cell.id not in self.entries and self.newer.includes_cell(cell):
            has_fallback = cell.placement == "fallback"
            return f"{cell.status}{', with CPU fallback' if has_fallback else ''}"
        older = self._without_newer_cases(cell).problems
        newer = (problem for problem in cell.problems if problem not in older)
        return "; ".join(dict.fromkeys(f"{p.status} in {kind_label(p.family, p.kind)}" for p in newer))

    def tolerates(self, cell: Cell) -> bool:
        is_covered = self.updating or cell.id in self.entries or self.novelty(cell)
        return bool(self.name and is_covered) and not self.regression(cell)

    def improvement(self, cell: Cell) -> str:
        entry = self.entries.get(cell.id)
        if entry is None or self.regression(cell):
            return ""
        is_another_failure = cell.status in FAILING and cell.status not in entry.problems
        if not is_another_failure and all(is_better(old, cell.status) for old in entry.statuses):
            return f"{cell.status}, was {' or '.join(entry.statuses)}"
        if entry.placement == "fallback" and cell.status == "pass" and cell.placement != "unknown":
            gone = [op for op in entry.fallback_ops if op not in cell.fallback_ops]
            if gone or cell.placement == "device":
                return f"no longer falls back{': ' if gone else ''}{', '.join(gone)}"
        return ""

    def allowed_fallbacks(self, cell_id: str) -> list[str]:
        entry = self.entries.get(cell_id)
        if self.updating:
            return ["*"]
        return (entry.fallback_ops or ["*"]) if entry and entry.placement == "fallback" else []

    def known_death(self, cell_id: str) -> str:
        """The status of a cell that is known to do nothing but crash or hang."""
        entry = self.entries.get(cell_id)
        return " or ".join(entry.statuses) if entry and set(entry.statuses) <= {"crash", "timeout"} else ""

    def why_speed_is_not_gated(self, environment: Environment, depth: str) -> str:
        if self.speeds and self.speeds.device != device_label(environment):
            return f"the earlier run was on {self.speeds.device}"
        if self.speeds and (self.speeds.depth == "quick") != (depth == "quick"):
            return f"the earlier run's depth was {self.speeds.depth}, which has other sizes"
        return ""

    def timed_in_both(self, cells: Iterable[Cell]) -> int:
        return sum(bool(self.speeds and cell.id in self.speeds.rounds and rounds_of(cell)) for cell in cells)

    def slowdown(self, cell: Cell) -> str:
        factor = slowdown_between(self.speeds.rounds.get(cell.id, []), rounds_of(cell)) if self.speeds else None
        return f"{factor:.2f} times as slow as in the earlier run, in every round" if factor else ""
