"""The baseline: which results a repository tolerates."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import read_document, write_atomically
from pytest_amdgpu.matrix.document import FAILING, WORST_FIRST, Cell, Evidence, Matrix, Placement, Status
from pytest_amdgpu.matrix.origins import device_failures, fault_ids, only_pytorch_fails
from pytest_amdgpu.matrix.support import lacks

FORMAT_VERSION = 1


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    status: Status | list[Status]
    """Several, for a flaky cell."""
    placement: Placement = "unknown"
    fallback_ops: list[str] = []
    reason: str = ""
    known_faults: list[str] = []
    """PyTorch's, if they were all that failed. A fault of the device's is then not tolerated."""
    lacks: list[str] = []
    """The kinds of case that were refused, in a cell that passed."""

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
        depth = matrix.run.depth if any(cell.suite != "models" for cell in matrix.cells) else ""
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


class _File(msgspec.Struct):
    cells: dict[str, msgspec.Raw]
    environment: Origin = Origin()


def read_baseline(path: Path) -> Baseline:
    file = read_document(path, "baseline", _File, FORMAT_VERSION)
    return Baseline(file.environment, {cell_id: _entry(path, cell_id, raw) for cell_id, raw in file.cells.items()})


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
        "and may have placement, fallback_ops, known_faults, lacks and reason."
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
    head = b'{"format_version": %d, "kind": "baseline",\n' % FORMAT_VERSION
    return head + b' "environment": %s,\n "cells": {\n%s\n }}\n' % (line(baseline.environment), cells)


def updated(baseline: Baseline, origin: Origin, cells: Iterable[Cell]) -> Baseline:
    """Cells that were not measured keep their entries, and all keep their reasons."""
    fresh = {cell.id: _entry_for(cell, baseline.cells.get(cell.id)) for cell in cells if cell.status != "not_run"}
    depth = origin.depth or baseline.environment.depth
    return Baseline(msgspec.structs.replace(origin, depth=depth), baseline.cells | fresh)


def _entry_for(cell: Cell, old: Entry | None) -> Entry:
    if old is None or len(old.statuses) == 1:
        known_faults = fault_ids(cell) if only_pytorch_fails(cell) else []
        return Entry(
            cell.status, cell.placement, cell.fallback_ops, old.reason if old else "", known_faults, lacks(cell)
        )
    # One run can't show that a cell has stopped being flaky, and one that failed early saw only some of its ops.
    statuses = list(dict.fromkeys([*old.statuses, cell.status]))
    known_faults = sorted({*old.known_faults, *fault_ids(cell)})
    if device_failures(cell) or (FAILING.intersection(old.statuses) and not old.known_faults):
        known_faults = []
    lacking = sorted({*old.lacks, *lacks(cell)})
    if cell.status == "pass":
        return Entry(statuses, cell.placement, cell.fallback_ops, old.reason, known_faults, lacking)
    placement = cell.placement if cell.placement == "fallback" else old.placement
    return Entry(
        statuses, placement, sorted({*old.fallback_ops, *cell.fallback_ops}), old.reason, known_faults, lacking
    )
