"""What the pages' scripts are given to draw: cells, findings, suites, and the figures that cells are compared by."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from pytest_amdgpu.report.finding_text import facts, sections
from pytest_amdgpu.report.text import command_line
from pytest_amdgpu.report.wording import count_verdicts, exceptions, falls_back, is_predicted_speed, verdict
from pytest_amdgpu.results.document import FAILING, Cell, Evidence, Matrix, Problem
from pytest_amdgpu.results.findings.finding import Finding
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES
from pytest_amdgpu.results.origins import fault_ids, only_pytorch_fails
from pytest_amdgpu.results.suites import ALL_SUITES
from pytest_amdgpu.results.summary import kind_label, script_path

_SHOWN_APART = ("Example", "What to do", "Report")


def findings_data(found: Sequence[Finding], evidence: Evidence) -> list[dict[str, Any]]:
    return [_data(finding, heading, evidence) for heading, group in sections(found).items() for finding in group]


def _data(finding: Finding, heading: str, evidence: Evidence) -> dict[str, Any]:
    relabelled = {"Still works": "No known blocker"} if evidence == "predicted" else {}
    names = ("id", "title", "severity", "origin", "models", "cells", "advice", "link")
    return {name: getattr(finding, name) for name in names} | {
        "group": heading,
        "facts": [
            (relabelled.get(label, label), text) for label, text in facts(finding).items() if label not in _SHOWN_APART
        ],
        "example": {name: getattr(finding.example, name) for name in ("cell", "detail", "script")},
        "issue_command": command_line("pytest-amdgpu", "findings", "matrix.json", "--issue", finding.id),
        "rerun_option": command_line(f"--amd-rerun={finding.id}"),
    }


@dataclass(frozen=True)
class SuiteSummary:
    name: str
    title: str
    explanation: str
    totals: dict[str, int]
    fallback_count: int


def introduce_suites(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The title and explanation of each: the known suites in their order, then the others alphabetically."""
    present = set(names)
    known = {name: (suite.title, suite.explanation) for name, suite in ALL_SUITES.items() if name in present}
    return known | {name: (name, "") for name in sorted(present - known.keys())}


def summarise_suites(matrix: Matrix) -> list[SuiteSummary]:
    summaries = []
    for name, (title, explanation) in introduce_suites(cell.suite for cell in matrix.cells).items():
        cells = [cell for cell in matrix.cells if cell.suite == name]
        totals = count_verdicts(verdict(cell, matrix.evidence) for cell in cells)
        summaries.append(SuiteSummary(name, title, explanation, totals, sum(map(falls_back, cells))))
    return summaries


_SHAPE_MODES = ("fixed shapes", "changing shapes")


def figures_of(cell: Cell) -> dict[str, float]:
    present = (name for name in cell.traits.main_metrics if _is_number(cell.metrics.get(name)))
    main = {name: cell.metrics[name]} if (name := next(present, "")) else {}
    return main | _memory_figures(cell) if cell.traits.measures_memory else main


def _memory_figures(cell: Cell) -> dict[str, float]:
    """Live tensors can be counted even where the backend has no counter, and so no peak."""

    def growth(*gauges: str) -> float | None:
        return _largest(_at(cell.metrics, mode, "growth_per_step", gauge) for mode in _SHAPE_MODES for gauge in gauges)

    samples = _at(cell.metrics, _SHAPE_MODES[0], "bytes", "live tensors")
    found = {
        "tensor_bytes": _largest(samples) if isinstance(samples, list) else None,
        "growth_bytes": growth("device", "live tensors"),
        # The host's memory drifts in healthy runs too.
        "host_growth_bytes": growth("host heap", "host") if cell.status == "leak" else None,
    }
    return {name: value for name, value in found.items() if value is not None}


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _largest(values: Iterable[Any]) -> float | None:
    numbers: list[float] = [value for value in values if _is_number(value)]
    return max(numbers, default=None)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def page_data(matrix: Matrix, findings: Sequence[Finding], suites: Sequence[SuiteSummary]) -> dict[str, Any]:
    return {
        "filters": ["q", "suite", "status", "fallback", "category", "dtype", "finding"],
        "places": ["cell"],
        "suites": [dataclasses.asdict(suite) for suite in suites],
        "cells": [cell_data(cell, matrix.evidence) for cell in matrix.cells],
        "findings": findings_data(findings, matrix.evidence),
    }


def exceptions_of(cell: Cell, evidence: Evidence) -> str:
    """Models have no ordinary samples to go by, but one that fails only under inference_mode ran under no_grad."""
    said = exceptions(cell, evidence)
    if said or not cell.problems or not all(map(is_of_inference_mode, cell.problems)):
        return said
    is_checked = evidence != "predicted" and "routing" not in cell.metrics
    return f"{'works' if is_checked else 'no known blocker'}, except: under inference_mode"


def is_of_inference_mode(problem: Problem) -> bool:
    return (problem.family, problem.kind) == ("modes", "inference_mode")


def is_broken(cell: Cell, evidence: Evidence) -> bool:
    """An op that fails in its ordinary calls, and not just in some kinds of case."""
    fails = cell.status in FAILING and cell.status != "not_run" and evidence != "predicted"
    return fails and cell.traits.is_catalogue and "routing" not in cell.metrics and not exceptions_of(cell, evidence)


def cell_data(cell: Cell, evidence: Evidence) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.structs.asdict(cell) | {
        "status": verdict(cell, evidence),
        "placement": "fallback" if falls_back(cell) else cell.placement,
        "predicted": evidence == "predicted",
        "problems": [
            msgspec.structs.asdict(problem) | {"label": kind_label(problem.family, problem.kind)}
            for problem in cell.problems
        ],
        "metrics": {} if is_predicted_speed(cell, evidence) else spell_non_finite(cell.metrics),
        "figures": figures_of(cell) if cell.traits.measures_memory else {},
        "exceptions": exceptions_of(cell, evidence),
        "broken": is_broken(cell, evidence),
        "only_pytorch": only_pytorch_fails(cell),
        "known_faults": [
            {"summary": fault.summary, "link": fault.link} for fault in map(KNOWN_ISSUES.get, fault_ids(cell)) if fault
        ],
        "script_path": script_path(cell) if cell.script else "",
    }
    # Most fields of most cells are empty; data.js puts them back.
    return {name: value for name, value in fields.items() if value}


def spell_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and an error of `inf` is worth showing."""
    if isinstance(value, dict):
        return {key: spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
