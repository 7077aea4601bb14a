"""Finds the smallest input of a failing case's kind."""

import time

from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.ops.contract import Contract
from pytest_amdgpu.suites.ops.verdict import Trial

_SHRINK_SECONDS = 5
_shortest: dict[str, int] = {}
"""By op, the length at which its last failure began. One fault shows in many cells, and is searched for once."""


def smallest_failure(context: Context, trial: Trial, contract: Contract) -> tuple[Trial, Outcome]:
    """Searches for the shortest length at which a case still fails, within a time limit."""
    trial.prepare()
    outcome = trial.run(context.backend)
    resize = trial.case.resize
    passing, failing = 0, resize.length if resize and outcome.status != "pass" else 0
    deadline = time.monotonic() + _SHRINK_SECONDS
    known = _shortest.pop(trial.entry.name, None) or next(reversed(_shortest.values()), 0)
    while resize and failing - passing > 1 and time.monotonic() < deadline:
        context.alive()
        length = next(guess for guess in (known, known - 1, (passing + failing) // 2) if passing < guess < failing)
        smaller = Trial(trial.entry, resize.build(length))
        is_valid = contract.allows(smaller.case) and smaller.prepare()
        if is_valid and _fails_alike(found := smaller.run(context.backend), outcome):
            trial, outcome, failing = smaller, found, length
        else:
            passing = length
    if failing or known:
        _shortest[trial.entry.name] = failing or known
    return trial, outcome


def _fails_alike(found: Outcome, original: Outcome) -> bool:
    """Another error may be another fault, and another's."""
    return found.status == original.status and (found.status != "error" or found.cause == original.cause)
