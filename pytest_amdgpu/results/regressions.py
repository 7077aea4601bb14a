"""What counts as worse, and as better, for both the baseline and `diff`."""

from collections.abc import Collection

from pytest_amdgpu.results.document import FAILING, WORST_FIRST, Cell, Placement, Status

_UNMEASURED: frozenset[Status] = frozenset({"not_run", "not_applicable"})


def is_worse(old: Status, new: Status) -> bool:
    """Losing a result counts too: a cell that didn't run, or that passed and is now skipped."""
    if new == old:
        return False
    if new in _UNMEASURED:
        return new == "not_run" or old == "pass"
    if old in _UNMEASURED:
        return new in FAILING
    return WORST_FIRST.index(new) < WORST_FIRST.index(old)


def is_better(old: Status, new: Status) -> bool:
    if new in _UNMEASURED or old in _UNMEASURED:
        return new == "pass"
    return WORST_FIRST.index(new) > WORST_FIRST.index(old)


def new_fallbacks(placement: Placement, fallback_ops: Collection[str], cell: Cell) -> list[str]:
    """What `cell` runs on the CPU that an earlier result did not. An unknown placement promised nothing."""
    if cell.placement != "fallback" or placement == "unknown":
        return []
    if placement == "fallback":
        return [op for op in cell.fallback_ops if fallback_ops and op not in fallback_ops]
    return cell.fallback_ops or ["an op that the backend does not name"]
