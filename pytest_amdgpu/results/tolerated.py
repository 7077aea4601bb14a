"""A cell's problems, as a baseline lists them: without the values, sizes and places that change from run to run."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec

from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Cell, Problem, Status
from pytest_amdgpu.results.summary import kind_label

ANY = "any"
Share = Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,9}( of [0-9]{1,9})?|any)$")]
"""How many cases have the problem, of how many in its family."""
Listed = dict[Status, dict[str, Share]]

_IN_THE_BACKENDS_WORDS = (Cause.RAISED.code, Cause.UNSUPPORTED.code, Cause.PREDICTED.code)
_CHANGEABLE = re.compile(r"\S*[/\\]\S*|\b0x\w+|(?<![A-Za-z_\d])(?:-?\d[\d.,]*(?:e[-+]?\d+)?|N\b)")
_LONGEST_WORDS = 120


def listing(cell: Cell, problems: Iterable[Problem]) -> Listed:
    counts: Counter[tuple[Status, str, str]] = Counter()
    for problem in problems:
        for label in _labels(cell, problem):
            counts[problem.status, problem.family, label] += problem.count
    listed: Listed = {}
    for (status, family, label), count in counts.items():
        # In the suites another depth or torch has other cases, and then the counts say nothing.
        total = sum(cell.families.get(family, {}).values()) if cell.suite != "models" else 0
        listed.setdefault(status, {})[label] = f"{count} of {total}" if total else str(count)
    return listed


def has_spread(then: Share, now: Share) -> bool:
    (count_then, _, total_then), (count_now, _, total_now) = then.partition(" of "), now.partition(" of ")
    return then != ANY and total_then == total_now and int(count_now) > int(count_then)


def _labels(cell: Cell, problem: Problem) -> Iterator[str]:
    what = problem.known_fault or problem.code
    if problem.code in _IN_THE_BACKENDS_WORDS and not problem.known_fault:
        what = _CHANGEABLE.sub("N", problem.cause)[:_LONGEST_WORDS]
    label = ": ".join(filter(None, [kind_label(problem.family, problem.kind), what]))
    if problem.statement:
        label += f" at `{problem.statement}`"
    # Not their modules: another layer of a model meets the same fault.
    wrong_ops = {f"{wrong['op']} ({wrong['phase']})" for wrong in cell.metrics.get("wrong_ops", ())}
    if wrong_ops and problem.status == "mismatch" and not problem.kind and not problem.statement:
        yield from (f"{label} in {op}" for op in sorted(wrong_ops))
    else:
        yield label
