"""What changed between two matrices."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.origins import device_failures, only_pytorch_fails
from pytest_amdgpu.results.regressions import is_better, is_worse, new_fallbacks
from pytest_amdgpu.results.support import lacks
from pytest_amdgpu.results.worsening import cost_changes, more_failures


@dataclass(frozen=True)
class Change:
    old: Cell
    new: Cell
    is_alike: bool = True
    """The two runs had the same depth, so their cases and their workloads' sizes compare."""

    @property
    def more_failures(self) -> list[str]:
        is_comparable = self.is_alike and not is_better(self.old.status, self.new.status)
        return more_failures(self.old, self.new) if is_comparable else []

    @property
    def fewer_failures(self) -> bool:
        return self.old.status == self.new.status and bool(Change(self.new, self.old, self.is_alike).more_failures)

    @property
    def cost_changes(self) -> dict[str, bool]:
        return cost_changes(self.old, self.new) if self.is_alike else {}

    @property
    def new_fallbacks(self) -> list[str]:
        return new_fallbacks(self.old.placement, self.old.fallback_ops, self.new)

    @property
    def lost_support(self) -> list[str]:
        return sorted(set(lacks(self.new)) - set(lacks(self.old))) if self.old.status == "pass" else []

    @property
    def gained_support(self) -> list[str]:
        return Change(self.new, self.old).lost_support

    @property
    def device_began_to_fail(self) -> bool:
        return only_pytorch_fails(self.old) and bool(device_failures(self.new))

    @property
    def ended_fallbacks(self) -> list[str]:
        """A cell that stops early reaches fewer ops, so only one that passes has shown that a fallback is gone."""
        return new_fallbacks(self.new.placement, self.new.fallback_ops, self.old) if self.new.status == "pass" else []

    @property
    def is_regression(self) -> bool:
        within = self.new_fallbacks, self.lost_support, self.device_began_to_fail, self.more_failures
        return is_worse(self.old.status, self.new.status) or any(within) or any(self.cost_changes.values())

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


def compare(old: Iterable[Cell], new: Iterable[Cell], is_alike: bool = True) -> Difference:
    before, after = ({cell.id: cell for cell in cells} for cells in (old, new))
    difference = Difference(
        added=[after[cell_id] for cell_id in sorted(after.keys() - before.keys())],
        removed=[before[cell_id] for cell_id in sorted(before.keys() - after.keys())],
    )
    for cell_id in sorted(before.keys() & after.keys()):
        change = Change(before[cell_id], after[cell_id], is_alike)
        if change.is_regression:
            difference.regressions.append(change)
        elif change.is_fix:
            difference.fixes.append(change)
        elif (change.old.status, change.old.placement) != (change.new.status, change.new.placement):
            difference.other_changes.append(change)
        else:
            difference.unchanged += 1
    return difference
