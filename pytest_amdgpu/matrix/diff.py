"""What changed between two matrices."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_amdgpu.matrix.document import Cell
from pytest_amdgpu.matrix.origins import device_failures, only_pytorch_fails
from pytest_amdgpu.matrix.regressions import is_better, is_worse, new_fallbacks
from pytest_amdgpu.matrix.support import lacks


@dataclass(frozen=True)
class Change:
    old: Cell
    new: Cell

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


def compare(old: Iterable[Cell], new: Iterable[Cell]) -> Difference:
    before, after = ({cell.id: cell for cell in cells} for cells in (old, new))
    difference = Difference(
        added=[after[cell_id] for cell_id in sorted(after.keys() - before.keys())],
        removed=[before[cell_id] for cell_id in sorted(before.keys() - after.keys())],
    )
    for cell_id in sorted(before.keys() & after.keys()):
        change = Change(before[cell_id], after[cell_id])
        is_worse_within = change.new_fallbacks or change.lost_support or change.device_began_to_fail
        if is_worse(change.old.status, change.new.status) or is_worse_within:
            difference.regressions.append(change)
        elif is_better(change.old.status, change.new.status) or change.ended_fallbacks or change.gained_support:
            difference.fixes.append(change)
        elif (change.old.status, change.old.placement) != (change.new.status, change.new.placement):
            difference.other_changes.append(change)
        else:
            difference.unchanged += 1
    return difference
