"""The one answer to "did it get worse?". The gate asks it of a baseline's entry, and `diff` of an earlier cell's."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from pytest_amdgpu.results.baseline import Entry, Listed, Tally, tallies
from pytest_amdgpu.results.coverage import includes_problem
from pytest_amdgpu.results.document import (
    FAILING,
    NON_FINITE_ERROR,
    SKIPPED_AS_KNOWN,
    WORST_FIRST,
    Cell,
    Placement,
    Status,
    worst,
)
from pytest_amdgpu.results.summary import kind_label
from pytest_amdgpu.results.support import lacks

_UNMEASURED: frozenset[Status] = frozenset({"not_run", "not_applicable"})
_ERROR_NOISE = 4
"""The factor by which one bug's error may differ from run to run."""
_GARBAGE = 0.25
"""Beyond this relative error a result is noise, and one finite error is no worse than another."""
_STRAY_MEMORY = 100
"""Beyond this it is probably memory that was never written, which holds a NaN in one run and not in the next."""


@dataclass(frozen=True)
class Regression:
    """How a cell is worse than it was. It is false if the cell is not."""

    status: str = ""
    """What the cell is now, if that is a worse status."""
    problems: tuple[str, ...] = ()
    """Those that are new, have spread or have grown."""
    fallbacks: tuple[str, ...] = ()
    """The ops that now run on the CPU."""

    def __bool__(self) -> bool:
        return bool(self.status or self.problems or self.fallbacks)


def regression(then: Entry, now: Cell, newer_cases: frozenset[str] = frozenset()) -> Regression:
    """How `now` is worse than `then`. `newer_cases` were not tried then, so what they find does not count."""
    if SKIPPED_AS_KNOWN in now.metrics:
        return Regression()
    fallbacks = tuple(new_fallbacks(then.placement, then.fallback_ops, now))
    now = without_cases(now, newer_cases | then.predates)
    if status := _worse_status(then, now):
        return Regression(status, (), fallbacks)
    return Regression("", tuple(_worse_problems(then, now)), fallbacks)


def without_cases(cell: Cell, cases: frozenset[str]) -> Cell:
    """A cell as it would be if these families and kinds of case had not been tried."""
    others = [problem for problem in cell.problems if not includes_problem(cases, problem)]
    if not cell.traits.is_catalogue or len(others) == len(cell.problems):
        return cell
    status = worst(["pass", *(problem.status for problem in others)])
    return replace(cell, problems=others, status="pass" if cell.status == "pass" else status)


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
    """Whether a change of status is an improvement. If either was not measured, only a pass is one."""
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


def _worse_status(then: Entry, now: Cell) -> str:
    status = worst([now.status, *(problem.status for problem in now.problems)])
    if status in then.statuses or status in then.problems:
        return ""
    # A test that fails in another way has not got better. It has only stopped before the failure that is listed.
    is_other_failure = now.traits.is_users and status not in ("pass", "not_applicable")
    if not is_other_failure and not any(is_worse(old, status) for old in then.statuses):
        return ""
    return f"no longer supports {', '.join(lacks(now))}" if lacks(now) else status


def _worse_problems(then: Entry, now: Cell) -> Iterator[str]:
    if not then.problems:
        return
    found = tallies(now, then.problems)
    for tally in found:
        if tally.status in then.statuses and tally.status not in then.problems:
            continue
        share = then.problems.get(tally.status, {}).get(tally.label)
        if share is None:
            if now.traits.is_users or not _is_refused_instead(tally, found, then.problems):
                yield f"new {tally.status} ({tally.label})"
        elif tally.has_spread_from(share):
            yield f"more cases of {tally.status} ({tally.label}: {tally.share}, was {share})"
        elif tally.is_of_same_cases(share) and (growth := _error_growth(then, tally, now)):
            yield f"larger error ({tally.label}: {growth})"


def _is_refused_instead(tally: Tally, found: list[Tally], listed: Listed) -> bool:
    """Whether it is a refusal that replaces a problem of the same cases: a failure, or a refusal in other words."""
    remaining = {(other.status, other.label) for other in found}
    gone = (label for status, labels in listed.items() for label in labels if (status, label) not in remaining)
    kind = kind_label(tally.problems[0].family, tally.problems[0].kind)
    return tally.status == "unsupported" and any(label.startswith(f"{kind}: " if kind else "") for label in gone)


def _error_growth(then: Entry, tally: Tally, now: Cell) -> str:
    if not (before := then.errors.get(tally.label)):
        return ""
    if not any(problem.max_rel_error for problem in now.problems):  # an older release saved only the cell's largest
        before = max(then.errors.values())
    if tally.error >= NON_FINITE_ERROR and before < _STRAY_MEMORY:
        return f"NaN or infinity, was {before:.2g}"
    return f"{tally.error:.2g}, was {before:.2g}" if before < _GARBAGE and tally.error > _ERROR_NOISE * before else ""
