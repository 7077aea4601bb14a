"""Findings as the pages' scripts are given them."""

from collections.abc import Sequence
from typing import Any

from pytest_amdgpu.report.finding_text import facts, sections
from pytest_amdgpu.report.text import command_line
from pytest_amdgpu.results.document import Evidence
from pytest_amdgpu.results.findings.finding import Finding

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
