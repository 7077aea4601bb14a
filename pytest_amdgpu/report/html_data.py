"""What the scripts of matrix.html are given to draw."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from pytest_amdgpu.matrix.document import FAILING, Cell, Matrix, Status
from pytest_amdgpu.matrix.summary import Finding, kind_label, script_path
from pytest_amdgpu.report.html_suites import SuiteSummary

BASE_FAMILIES = ("opinfo", "models")
_HARMLESS: frozenset[Status] = frozenset({"pass", "not_applicable"})


class StatusLook(NamedTuple):
    symbol: str
    label: str
    meaning: str


STATUS_LOOKS: dict[Status, StatusLook] = {
    "pass": StatusLook("✓", "pass", "Every case passed."),
    "crash": StatusLook("✕", "crash", "The process died."),
    "timeout": StatusLook("T", "timeout", "A case hung."),
    "mismatch": StatusLook("≠", "mismatch", "A wrong result, with no error."),
    "leak": StatusLook("L", "leak", "Device memory kept growing."),
    "error": StatusLook("!", "error", "An exception that does not say the op is unsupported."),
    "not_run": StatusLook("?", "not run", "The run did not get to it."),
    "unsupported": StatusLook("∅", "unsupported", "The backend says that it lacks this."),
    "not_applicable": StatusLook("·", "not applicable", "No such op, or no reference to compare with."),
}


def page_data(matrix: Matrix, findings: Sequence[Finding], suites: Sequence[SuiteSummary]) -> dict[str, Any]:
    position = {cell.id: index for index, cell in enumerate(matrix.cells)}
    return {
        "looks": {status: look._asdict() for status, look in STATUS_LOOKS.items()},
        "failing": sorted(FAILING),
        "suites": [dataclasses.asdict(suite) for suite in suites],
        "cells": [_cell_data(cell) for cell in matrix.cells],
        "findings": [
            {
                "key": finding_key(finding),
                "cause": finding.cause,
                "positions": [position[cell_id] for cell_id in finding.cell_ids],
            }
            for finding in findings
        ],
    }


def finding_key(finding: Finding) -> str:
    """Names a finding in a link. Unlike its rank, this still means the same cause in the next run's page."""
    return hashlib.sha256(ascii((finding.status, finding.cause)).encode()).hexdigest()[:10]


def works_except(cell: Cell) -> list[str]:
    """The case kinds that go wrong in a cell whose base family passes; empty for any other cell."""
    base_statuses = {status for family in BASE_FAMILIES for status in cell.families.get(family, {})}
    if cell.status in _HARMLESS or "pass" not in base_statuses or not base_statuses <= _HARMLESS:
        return []
    kinds = dict.fromkeys(kind_label(problem.family, problem.kind) for problem in cell.problems)
    explained = {problem.family for problem in cell.problems}
    others = [name for name, counts in cell.families.items() if name not in explained and counts.keys() - _HARMLESS]
    return [*kinds, *others]


def _cell_data(cell: Cell) -> dict[str, Any]:
    fields = msgspec.structs.asdict(cell) | {
        "problems": [
            msgspec.structs.asdict(problem) | {"label": kind_label(problem.family, problem.kind)}
            for problem in cell.problems
        ],
        "metrics": _spell_non_finite(cell.metrics),
        "works_except": works_except(cell),
        "script_path": script_path(cell) if cell.script else "",
    }
    # Most fields of most cells are empty; data.js puts them back.
    return {name: value for name, value in fields.items() if value}


def _spell_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and an error of `inf` is worth showing."""
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_non_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
