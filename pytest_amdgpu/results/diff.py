"""What changed between two matrices."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace
from packaging.version import Version

from pytest_amdgpu.results.baseline import Entry
from pytest_amdgpu.results.coverage import cases_added, release_of
from pytest_amdgpu.results.document import Cell, RunInfo
from pytest_amdgpu.results.regressions import Regression, is_better, regression
from pytest_amdgpu.results.speeds import rounds_of, slowdown_between
from pytest_amdgpu.results.support import lacks

_MORE_MEMORY, _LEAST_BYTES = 1.1, 2**20
_FIRST_TO_LIST_EVERY_OP = Version("0.2.0")
"""Earlier releases gave a model or a test one problem, which named neither its ops nor its statement."""


@dataclass(frozen=True)
class Runs:
    """What the difference between the two runs themselves means for a comparison of their cells."""

    same_depth: bool = True
    """So the workloads had the same sizes, and their time and memory compare."""
    same_detail: bool = True
    """Both describe a model's problems equally fully."""
    added_cases: frozenset[str] = frozenset()
    dropped_cases: frozenset[str] = frozenset()

    @classmethod
    def of(cls, old: RunInfo, new: RunInfo) -> "Runs":
        is_early = {release < _FIRST_TO_LIST_EVERY_OP for run in (old, new) if (release := release_of(run))}
        return cls(old.depth == new.depth, len(is_early) < 2, cases_added(old, new), cases_added(new, old))


@dataclass(frozen=True)
class Change:
    """One cell, in both matrices."""

    old: Cell
    new: Cell
    runs: Runs

    @cached_property
    def worse(self) -> Regression:
        """What the gate would say, with a baseline of the old run."""
        return regression(self._entry_of(self.old), self.new, self.runs.added_cases)

    @cached_property
    def _undone(self) -> Regression:
        return regression(self._entry_of(self.new), self.old, self.runs.dropped_cases)

    def _entry_of(self, cell: Cell) -> Entry:
        entry = Entry.of(cell)
        return entry if self.runs.same_detail or cell.traits.is_catalogue else replace(entry, problems={})

    @property
    def fewer_failures(self) -> bool:
        return self.old.status == self.new.status and bool(self._undone.problems)

    @property
    def cost_changes(self) -> dict[str, bool]:
        return _cost_changes(self.old, self.new) if self.runs.same_depth else {}

    @property
    def lost_support(self) -> list[str]:
        return sorted(set(lacks(self.new)) - set(lacks(self.old))) if self.old.status == "pass" else []

    @property
    def gained_support(self) -> list[str]:
        return Change(self.new, self.old, self.runs).lost_support if self._undone else []

    @property
    def ended_fallbacks(self) -> tuple[str, ...]:
        """A cell that stops early reaches fewer ops, so only one that passes has shown that a fallback is gone."""
        return self._undone.fallbacks if self.new.status == "pass" else ()

    @property
    def is_regression(self) -> bool:
        return bool(self.worse) or any(self.cost_changes.values())

    @property
    def is_fix(self) -> bool:
        within = self.ended_fallbacks, self.gained_support, self.fewer_failures, self.cost_changes
        return not self.is_regression and (is_better(self.old.status, self.new.status) or any(within))


@dataclass
class Difference:
    """Every cell of either matrix is in exactly one of these."""

    regressions: list[Change] = field(default_factory=list)
    fixes: list[Change] = field(default_factory=list)
    other_changes: list[Change] = field(default_factory=list)
    added: list[Cell] = field(default_factory=list)
    removed: list[Cell] = field(default_factory=list)
    unchanged: int = 0

    @property
    def compared(self) -> int:
        return len(self.regressions) + len(self.fixes) + len(self.other_changes) + self.unchanged


def compare(old: Iterable[Cell], new: Iterable[Cell], runs: Runs | None = None) -> Difference:
    """Sorts the cells of two matrices by how they changed. By default the two runs are taken to be alike."""
    before, after = ({cell.id: cell for cell in cells} for cells in (old, new))
    difference = Difference(
        added=[after[cell_id] for cell_id in sorted(after.keys() - before.keys())],
        removed=[before[cell_id] for cell_id in sorted(before.keys() - after.keys())],
    )
    for cell_id in sorted(before.keys() & after.keys()):
        change = Change(before[cell_id], after[cell_id], runs or Runs())
        if change.is_regression:
            difference.regressions.append(change)
        elif change.is_fix:
            difference.fixes.append(change)
        elif (change.old.status, change.old.placement) != (change.new.status, change.new.placement):
            difference.other_changes.append(change)
        else:
            difference.unchanged += 1
    return difference


def _cost_changes(old: Cell, new: Cell) -> dict[str, bool]:
    """Of time and memory, beyond their noise. With each, whether it is for the worse."""
    changes = {}
    for worse, pair in ((True, (old, new)), (False, (new, old))):
        if factor := slowdown_between(rounds_of(pair[0]), rounds_of(pair[1])):
            changes[f"{factor:.2f} times as {'slow' if worse else 'fast'}, in every round"] = worse
    then, now = (_number(cell, "peak_bytes") for cell in (old, new))
    if _differ(then, now) and abs(now - then) > _LEAST_BYTES:
        changes[f"peak memory went from {then / 2**20:,.1f} to {now / 2**20:,.1f} MiB"] = now > then
    then, now = (_number(cell, "largest_batch") for cell in (old, new))
    if _differ(then, now):
        changes[f"the largest batch went from {then:,.0f} to {now:,.0f}"] = now < then
    return changes


def _differ(then: float, now: float) -> bool:
    return 0 < _MORE_MEMORY * min(then, now) < max(then, now)


def _number(cell: Cell, metric: str) -> float:
    value = cell.metrics.get(metric)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else 0.0
