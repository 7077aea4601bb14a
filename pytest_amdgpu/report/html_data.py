"""What the scripts of matrix.html are given to draw."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import msgspec

from pytest_amdgpu.report.figures import figures_of
from pytest_amdgpu.report.html_findings import findings_data
from pytest_amdgpu.report.html_suites import SuiteSummary
from pytest_amdgpu.report.wording import exceptions, falls_back, is_predicted_speed, verdict
from pytest_amdgpu.results.document import FAILING, Cell, Evidence, Matrix, Problem
from pytest_amdgpu.results.findings.finding import Finding
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES
from pytest_amdgpu.results.origins import fault_ids, only_pytorch_fails
from pytest_amdgpu.results.summary import kind_label, script_path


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
