"""A cell's problems, as a baseline lists them: without the values, sizes and places that change from run to run."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import NON_FINITE_ERROR, Cell, Problem, Status
from pytest_amdgpu.results.summary import kind_label

ANY = "any"
Share = Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,9}( of [0-9]{1,9})?|any)$")]
"""How many cases have the problem, of how many in its family."""
Listed = dict[Status, dict[str, Share]]

_IN_THE_BACKENDS_WORDS = (Cause.RAISED.code, Cause.UNSUPPORTED.code, Cause.PREDICTED.code)
_CHANGEABLE = re.compile(r"\S*[/\\]\S*|\b0x\w+|(?<![A-Za-z_\d])(?:-?\d[\d.,]*(?:e[-+]?\d+)?|N\b)")
_LONGEST_WORDS = 120
_DEATHS = (Cause.PROCESS_DIED.code, Cause.FATAL_DTYPE.code)
_GPU_FAULTS = (Cause.GPU_HANG.code, Cause.GPU_MEMORY_FAULT.code, Cause.DEVICE_LOST.code)
_SIGNAL = re.compile(r"\b(?:SIG[A-Z0-9]+|0x[89A-F][0-9A-F]{7}|(?:signal|exit code) \d+)\b")
"""As the operating system names a process's end."""


@dataclass(frozen=True)
class Tally:
    """The problems of one cell that a baseline lists under one label."""

    status: Status
    label: str
    problems: list[Problem]
    total: int
    """The cases in their family; 0 where that is not known."""
    error: float
    """The largest relative error among them; 0 where none was measured."""

    @property
    def count(self) -> int:
        return sum(problem.count for problem in self.problems)

    @property
    def share(self) -> Share:
        return f"{self.count} of {self.total}" if self.total else str(self.count)

    def is_of_same_cases(self, share: Share) -> bool:
        """Another depth or torch has other cases, and then counts and errors do not compare."""
        return share == ANY or int(share.partition(" of ")[2] or 0) == self.total

    def has_spread_from(self, share: Share) -> bool:
        return share != ANY and self.is_of_same_cases(share) and self.count > int(share.partition(" of ")[0])


def tallies(cell: Cell, listed: Listed) -> list[Tally]:
    """A cell's problems by label. Each gets the fullest of its labels that is `listed`, or else its fullest."""
    groups: dict[tuple[Status, str, str], list[Problem]] = defaultdict(list)
    for problem in cell.problems:
        known = listed.get(problem.status, {})
        for suffix in _wrong_ops(cell, problem):
            labels = [label + suffix for label in _labels(cell, problem)]
            label = next((label for label in labels if label in known), labels[0])
            groups[problem.status, problem.family, label].append(problem)
    totals = {} if cell.traits.is_users else {family: sum(counts.values()) for family, counts in cell.families.items()}
    return [
        Tally(status, label, problems, totals.get(family, 0), _error(cell, problems) if status == "mismatch" else 0.0)
        for (status, family, label), problems in groups.items()
    ]


def _labels(cell: Cell, problem: Problem) -> list[str]:
    """Its full label, and then those of releases that knew less about it, which tolerate what they always did."""
    forms = [problem]
    if problem.known_fault:
        forms.append(replace(problem, known_fault=""))
    if cell.traits.is_users and (problem.status in ("crash", "timeout") or problem.code in _GPU_FAULTS):
        forms += [replace(form, kind="", statement="") for form in forms]
    signal = _SIGNAL.search(problem.cause) if problem.code in _DEATHS else None
    return [_label(form, how) for how in ([f" ({signal[0]})", ""] if signal else [""]) for form in forms]


def _label(problem: Problem, signal: str) -> str:
    what = problem.known_fault or problem.code
    if problem.code in _IN_THE_BACKENDS_WORDS and not problem.known_fault:
        what = _CHANGEABLE.sub("N", problem.cause)[:_LONGEST_WORDS]
    label = ": ".join(filter(None, [kind_label(problem.family, problem.kind), what])) + signal
    return f"{label} at `{problem.statement}`" if problem.statement else label


def _wrong_ops(cell: Cell, problem: Problem) -> list[str]:
    """A model's problem is listed once for each wrong op. Not for each module: another layer meets the same bug."""
    named = cell.metrics.get("wrong_ops")
    if not isinstance(named, list) or problem.status != "mismatch" or problem.kind or problem.statement:
        return [""]
    return sorted({f" in {op.get('op')} ({op.get('phase')})" for op in named if isinstance(op, dict)}) or [""]


def _error(cell: Cell, problems: list[Problem]) -> float:
    if any(problem.max_rel_error for problem in cell.problems):
        return max(problem.max_rel_error for problem in problems)
    largest = cell.metrics.get("max_rel_error")  # all that an older release saved
    return float(min(NON_FINITE_ERROR, max(largest, 0))) if isinstance(largest, int | float) else 0.0
