"""The baseline: which results a repository tolerates, and how it lists a cell's problems.

A problem's label leaves out the values, sizes and places that change from run to run.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import read_document, write_atomically
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.coverage import Coverage
from pytest_amdgpu.results.document import (
    NON_FINITE_ERROR,
    WORST_FIRST,
    Cell,
    Evidence,
    Matrix,
    Placement,
    Problem,
    Status,
)
from pytest_amdgpu.results.privacy import numbered
from pytest_amdgpu.results.secrets import known_secrets, masked
from pytest_amdgpu.results.suites import MODELS, suite_of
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


FORMAT_VERSION = 3


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a baseline tolerates of one cell."""

    status: Status | list[Status]
    """Several, for a flaky cell."""
    placement: Placement = "unknown"
    fallback_ops: list[str] = []
    reason: str = ""
    problems: Listed = {}
    """What is tolerated. A status that has nothing here is tolerated whatever its cause, as in format 1."""
    predates: frozenset[str] = frozenset()
    """The kinds of case that the file knows, but that this cell has not been measured with."""
    errors: dict[str, float] = {}
    """The relative error of each listed mismatch. One that has none here is tolerated however large it is."""

    @classmethod
    def of(cls, cell: Cell) -> "Entry":
        """The entry that tolerates this result, and nothing worse."""
        found, problems = tallies(cell, {}), Listed()
        for tally in found:
            problems.setdefault(tally.status, {})[tally.label] = tally.share
        errors = {tally.label: float(f"{tally.error:.2g}") for tally in found if tally.error}
        return cls(cell.status, cell.placement, cell.fallback_ops, problems=problems, errors=errors)

    @property
    def statuses(self) -> list[Status]:
        return self.status if isinstance(self.status, list) else [self.status]


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where the results came from."""

    backend: str = ""
    device_name: str = ""
    arch: str = ""
    driver: str = ""
    torch: str = ""
    versions: dict[str, str] = {}
    profile: str = ""
    evidence: Evidence | Literal[""] = ""
    depth: str = ""

    @classmethod
    def of(cls, matrix: Matrix) -> "Origin":
        depth = matrix.run.depth if any(not cell.traits.is_users for cell in matrix.cells) else ""
        return msgspec.convert(
            {**msgspec.to_builtins(matrix.environment), "evidence": matrix.evidence, "depth": depth}, cls
        )

    def differences(self, now: "Origin") -> list[str]:
        then, current = self._facts(), now._facts()
        return [
            f"{name} was {value}, and is now {current[name]}"
            for name, value in then.items()
            if value and current.get(name) and current[name] != value
        ]

    def _facts(self) -> dict[str, str]:
        facts = msgspec.structs.asdict(self)
        return {**facts.pop("versions"), **facts}


class Baseline(msgspec.Struct, frozen=True):
    """The results that a repository accepts, by cell id, with the environment that gave them."""

    environment: Origin = Origin()
    cells: dict[str, Entry] = {}
    knows: Coverage = Coverage()
    """What its writer could measure beyond release 0.1.0."""


class _File(msgspec.Struct):
    cells: dict[str, msgspec.Raw]
    environment: Origin = Origin()
    knows: Coverage = Coverage()


def read_baseline(path: Path) -> Baseline:
    """Loads and validates a baseline file. Raises SetupError, with the cause, if it is not one."""
    file = read_document(path, "baseline", _File, FORMAT_VERSION)
    entries = {cell_id: _entry(path, cell_id, raw) for cell_id, raw in file.cells.items()}
    return Baseline(file.environment, _without_secrets(entries), file.knows)


def _without_secrets(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Cells have their secrets masked, so an entry that still holds one would match nothing."""
    known, cleaned = known_secrets(), dict[str, Entry]()
    for cell_id, entry in entries.items():
        if own_test := re.fullmatch(f"{MODELS}/(.+)/any/test", cell_id):
            ids = (f"{MODELS}/{name}/any/test" for name in numbered(masked(own_test[1], known)))
            cell_id = next(other for other in ids if other not in cleaned)
        problems = {
            status: {masked(label, known): share for label, share in listed.items()}
            for status, listed in entry.problems.items()
        }
        errors = {masked(label, known): error for label, error in entry.errors.items()}
        cleaned[cell_id] = replace(entry, problems=problems, errors=errors)
    return cleaned


def _entry(path: Path, cell_id: str, raw: msgspec.Raw) -> Entry:
    try:
        entry = msgspec.json.decode(raw, type=Entry)
    except msgspec.DecodeError as error:
        problem = str(error)
    else:
        if entry.statuses:
            return entry
        problem = "its list of statuses is empty"
    raise SetupError(
        f"{path}, cell {cell_id}: {problem}. An entry has a status ({', '.join(WORST_FIRST)}, or a list of them), "
        "and may have placement, fallback_ops, problems, errors, predates and reason."
    )


def write_baseline(baseline: Baseline, path: Path) -> None:
    """Saves a baseline atomically. Raises SetupError, and leaves the old file, if it can't."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, encode(baseline))
    except OSError as error:
        raise SetupError(
            f"cannot write the baseline {path}: {error.strerror}. It is unchanged. Free some space, or close any "
            "program that has it open."
        ) from None


def encode(baseline: Baseline) -> bytes:
    """Writes a baseline as JSON with one sorted line for each cell, so that it diffs well."""

    def line(value: object) -> bytes:
        return msgspec.json.format(msgspec.json.encode(value, order="deterministic"), indent=0)

    cells = b",\n".join(b"  %s: %s" % (line(key), line(baseline.cells[key])) for key in sorted(baseline.cells))
    knows = b', "knows": %s' % line(baseline.knows) if baseline.knows != Coverage() else b""
    head = b'{"format_version": %d, "kind": "baseline",\n' % _oldest_format_for(baseline)
    return head + b' "environment": %s,\n "cells": {\n%s\n }%s}\n' % (line(baseline.environment), cells, knows)


def _oldest_format_for(baseline: Baseline) -> int:
    """So that a team's other releases can read the file for as long as possible."""
    entries = baseline.cells.values()
    if any(entry.errors for entry in entries):
        return FORMAT_VERSION
    return 2 if baseline.knows != Coverage() or any(entry.problems or entry.predates for entry in entries) else 1


def updated(baseline: Baseline, origin: Origin, cells: Iterable[Cell], knows: Coverage | None = None) -> Baseline:
    """Cells that were not measured keep their entries and their meaning, and all keep their reasons."""
    fresh = {cell.id: _entry_for(cell, baseline.cells.get(cell.id)) for cell in cells if cell.status != "not_run"}
    knows = knows or baseline.knows
    learnt = knows.cases - baseline.knows.cases
    kept = {
        cell_id: replace(entry, predates=entry.predates | learnt) if suite_of(cell_id).is_catalogue else entry
        for cell_id, entry in baseline.cells.items()
    }
    if baseline.cells:  # a newer cell gates once it has an entry, and not because other cells were measured
        knows = replace(baseline.knows, cases=baseline.knows.cases | learnt)
    return Baseline(replace(origin, depth=origin.depth or baseline.environment.depth), kept | fresh, knows)


def _entry_for(cell: Cell, old: Entry | None) -> Entry:
    fresh = Entry.of(cell)
    if old is None or len(old.statuses) == 1:
        return replace(fresh, reason=old.reason if old else "")
    # One run can't show that a cell has stopped being flaky, and one that failed early saw only some of its ops.
    statuses = list(dict.fromkeys([*old.statuses, cell.status]))
    problems = {
        status: dict.fromkeys([*old.problems.get(status, {}), *fresh.problems.get(status, {})], ANY)
        for status in old.problems | fresh.problems
        if status in old.problems or status not in old.statuses
    }
    if cell.status == "pass":
        return Entry(statuses, cell.placement, cell.fallback_ops, old.reason, problems)
    placement = cell.placement if cell.placement == "fallback" else old.placement
    return Entry(statuses, placement, sorted({*old.fallback_ops, *cell.fallback_ops}), old.reason, problems)
