"""How a cell can get worse while its status stays the same."""

from collections import Counter

from pytest_amdgpu.results.document import FAILING, Cell
from pytest_amdgpu.results.findings.kernels import wrong_kernels
from pytest_amdgpu.results.findings.titles import listed
from pytest_amdgpu.results.speeds import rounds_of, slowdown_between
from pytest_amdgpu.results.summary import kind_label

_LARGER_ERROR = 4
_GARBAGE = 0.25
"""A relative error beyond which a result is noise, and differs from run to run."""
_MORE_MEMORY, _LEAST_BYTES = 1.1, 2**20


def more_failures(old: Cell, new: Cell) -> list[str]:
    """For two failing cells that were measured at one depth."""
    if old.status not in FAILING or new.status not in FAILING:
        return []
    then, now = _failures(old), _failures(new)
    # A crash skips the rest of its kind, and a hang the rest of the cell, so those were not seen to be sound.
    unseen = {(p.family, p.kind) for p in old.problems if p.status in ("crash", "timeout")}
    fresh = [
        f"{status} in {kind_label(family, kind) or 'the test'}"
        for status, family, kind in now.keys() - then.keys()
        if (family, kind) not in unseen and old.status != "timeout" and (family in old.families or not family)
    ]
    reasons = [f"now also {listed(sorted(fresh))}"] if fresh and old.problems else []
    if sum(old.cases.values()) == sum(new.cases.values()):
        before, after = (sum(counts[key] for key in then) for counts in (then, now))
        if after > before:
            reasons.append(f"{after:,} cases fail where {before:,} did")
        reasons += _larger_error(old, new)
    wrong_then, wrong_now = wrong_kernels(old), wrong_kernels(new)
    if wrong_then and wrong_now - wrong_then:
        reasons.append(f"now also wrong: {listed(sorted(wrong_now - wrong_then))}")
    return reasons


def _failures(cell: Cell) -> Counter[tuple[str, str, str]]:
    """Without the backend's words, which an upgrade may change."""
    counts: Counter[tuple[str, str, str]] = Counter()
    for problem in cell.problems:
        if problem.status in FAILING:
            counts[problem.status, problem.family, problem.kind] += problem.count
    return counts


def _larger_error(old: Cell, new: Cell) -> list[str]:
    then, now = (_number(cell, "max_rel_error") for cell in (old, new))
    if old.status == new.status == "mismatch" and 0 < then < _GARBAGE and now > _LARGER_ERROR * then:
        return [f"the largest error grew from {then:.2g} to {now:.2g}"]
    return []


def cost_changes(old: Cell, new: Cell) -> dict[str, bool]:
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
