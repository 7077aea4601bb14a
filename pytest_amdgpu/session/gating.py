"""Holds the report of one of the user's own tests against the baseline."""

import pytest

from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.privacy import cell_without_secrets
from pytest_amdgpu.results.secrets import masked
from pytest_amdgpu.session.cells import regression_of, to_repeat, tolerance_note, whose_fault
from pytest_amdgpu.session.payload import Payload
from pytest_amdgpu.session.run import Run


def apply_gate(report: pytest.TestReport, cell: Cell, ran: bool, run: Run) -> Payload:
    """Changes a report's outcome where the baseline disagrees with it."""
    gate, cell = run.inputs.gate, cell_without_secrets(cell)
    # An xfail, or a check's failure that the test catches, is the test's own business until the baseline knows better.
    is_meant = not run.test.has_failed and (hasattr(report, "wasxfail") or (report.passed and cell.status != "pass"))
    regression = "" if is_meant and cell.id not in gate.entries else regression_of(cell, run)
    if regression and not report.failed:
        sites = cell.notes if cell.placement == "fallback" else []
        report.outcome = "failed"
        report.longrepr = for_terminal("\n".join([f"Regression: {regression}.", *filter(None, [cell.detail]), *sites]))
        vars(report).pop("wasxfail", None)
    elif report.failed and cell.status != "pass" and not regression and gate.tolerates(cell):
        report.outcome = "skipped"
        report.wasxfail = tolerance_note(cell, run)
    elif report.failed:
        remarks = filter(None, [regression and f"Regression: {regression}.", cell.hint, *whose_fault(cell)])
        if text := for_terminal("\n".join(remarks)):
            report.sections.append(("amdgpu", text))
    if report.failed:
        report.sections.append(("amdgpu", to_repeat(cell, run)))
    disarm(report)
    return Payload(cell, ran, regression)


def disarm(report: pytest.TestReport) -> None:
    """Masks the secrets and defuses the CI commands in a test's report.

    pytest prints an exception's text and a driver's output as they are, and copies them into JUnit's report.
    """
    report.sections[:] = [
        (name, masked(text) if "log" in name else for_terminal(text)) for name, text in report.sections
    ]
    if isinstance(report.longrepr, tuple):
        report.longrepr = (*report.longrepr[:2], for_terminal(report.longrepr[2]))
    elif isinstance(report.longrepr, str):
        report.longrepr = for_terminal(report.longrepr)
    if hasattr(report, "wasxfail"):
        report.wasxfail = for_terminal(report.wasxfail)
    for traceback, crash, _ in getattr(report.longrepr, "chain", ()):
        for entry in traceback.reprentries:
            entry.lines = [for_terminal(line) for line in entry.lines]
            if given := getattr(entry, "reprfuncargs", None):
                given.args = [(name, masked(f"{name}={value}").partition("=")[2]) for name, value in given.args]
            if variables := getattr(entry, "reprlocals", None):
                variables.lines = [masked(line) for line in variables.lines]
            if place := getattr(entry, "reprfileloc", None):
                place.message = for_terminal(place.message)
        if crash:
            crash.message = for_terminal(crash.message)
    if crash := getattr(report.longrepr, "reprcrash", None):
        crash.message = for_terminal(crash.message)
