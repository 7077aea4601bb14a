"""Findings in words, for a terminal and as JSON."""

from collections.abc import Sequence
from typing import Any

from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.findings.finding import Finding
from pytest_amdgpu.results.findings.titles import listed

OF_DEVICE, OF_PYTORCH, GAPS = "Findings", "Known issues of PyTorch itself, not of the device", "Not supported"
OF_TOOL = "False alarms of an older pytest-amdgpu, not faults of the device"
_HEADINGS = {"device": OF_DEVICE, "pytorch": OF_PYTORCH, "tool": OF_TOOL}
_MOST_IN_BRIEF = {OF_DEVICE: 8, OF_PYTORCH: 4, GAPS: 3, OF_TOOL: 3}
_LONGEST_LINE = 300


def sections(found: Sequence[Finding]) -> dict[str, list[Finding]]:
    """Groups findings under their headings, in the findings' own order."""
    grouped: dict[str, list[Finding]] = {}
    for finding in found:
        grouped.setdefault(section_of(finding), []).append(finding)
    return grouped


def section_of(finding: Finding) -> str:
    """The heading that it is listed under."""
    return GAPS if finding.severity == "gap" else _HEADINGS[finding.origin]


def briefly(found: Sequence[Finding]) -> list[str]:
    """Lists the first few findings under each heading, for the summary of a run."""
    lines = []
    for heading, group in sections(found).items():
        lines.append(
            f"{heading}. In the suites they fail only with --amd-strict:" if heading == OF_PYTORCH else f"{heading}:"
        )
        for finding in group[: _MOST_IN_BRIEF[heading]]:
            lines.append(first_line(finding))
            if heading == OF_DEVICE and finding.advice:
                lines.append(f"{'':11}{finding.advice}")
        if (more := len(group) - _MOST_IN_BRIEF[heading]) > 0:
            lines.append(f"  ... and {more:,} more.")
    return lines


def first_line(finding: Finding) -> str:
    """Words a finding in one line: its severity, title, id and extent."""
    return f"  {finding.severity:<8} {finding.title} [{finding.id}, {counted(len(finding.cells), 'test')}]"


def facts(finding: Finding) -> dict[str, str]:
    """Returns what is known of a finding, by label, without the empty entries."""
    said = {
        "When": finding.trigger,
        "Still works": finding.still_works,
        "Ops": listed(finding.ops, 8) if len(finding.ops) > 1 else "",
        "Real models": listed(finding.real_models, 8),
        "Models": listed(finding.models, 11),
        "Example": "" if finding.status == "pass" else " ".join(_ends(finding.example.detail))[:_LONGEST_LINE],
        "What to do": finding.advice,
        "Report": finding.link,
    }
    return {label: text for label, text in said.items() if text}


def _ends(detail: str) -> list[str]:
    """Between what went wrong and the case there may be a whole log."""
    lines = detail.strip().splitlines()
    return lines[:1] + lines[1:][-1:]


def in_full(finding: Finding, more: dict[str, str]) -> list[str]:
    """Words a finding with all of its facts, and those in `more`."""
    return [
        first_line(finding),
        *(f"{'':11}{label}: {text}" for label, text in (facts(finding) | more).items() if text),
    ]


def as_data(finding: Finding) -> dict[str, Any]:
    """Converts a finding to what `findings --json` prints."""
    names = ("id", "title", "severity", "origin", "ops", "cells", "status", "kernels", "trigger", "still_works")
    data = {
        name: getattr(finding, name)
        for name in (*names, "models", "real_models", "advice", "is_advice_verified", "link")
    }
    example = finding.example
    return data | {"example": {"cell": example.cell, "detail": example.detail, "script": example.script}}
