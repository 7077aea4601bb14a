"""The baseline: which results a repository tolerates."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import read_document, write_atomically
from pytest_amdgpu.results.coverage import Coverage
from pytest_amdgpu.results.document import WORST_FIRST, Cell, Evidence, Matrix, Placement, Status
from pytest_amdgpu.results.privacy import numbered
from pytest_amdgpu.results.secrets import known_secrets, masked
from pytest_amdgpu.results.suites import MODELS, suite_of
from pytest_amdgpu.results.tolerated import ANY, Listed, tallies

FORMAT_VERSION = 3


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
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
    environment: Origin = Origin()
    cells: dict[str, Entry] = {}
    knows: Coverage = Coverage()
    """What its writer could measure beyond release 0.1.0."""


class _File(msgspec.Struct):
    cells: dict[str, msgspec.Raw]
    environment: Origin = Origin()
    knows: Coverage = Coverage()


def read_baseline(path: Path) -> Baseline:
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
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, encode(baseline))
    except OSError as error:
        raise SetupError(
            f"cannot write the baseline {path}: {error.strerror}. It is unchanged. Free some space, or close any "
            "program that has it open."
        ) from None


def encode(baseline: Baseline) -> bytes:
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
