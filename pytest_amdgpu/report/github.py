"""The job summary and the annotations of GitHub Actions."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_amdgpu.report import predictions, terminal
from pytest_amdgpu.report.console import without_commands
from pytest_amdgpu.report.finding_text import sections
from pytest_amdgpu.report.gate import GateReport
from pytest_amdgpu.report.headline import headline
from pytest_amdgpu.report.text import markdown_text
from pytest_amdgpu.report.wording import caveats
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.origins import explanations
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.secrets import masked
from pytest_amdgpu.results.summary import CAVEATS

Place = tuple[Path, int] | None
"""A file and a line; None for the curated suites, which are not in the user's repository."""

# GitHub shows ten errors a step, and drops a summary of over 1 MiB.
_MOST_ANNOTATIONS, _MOST_ROWS, _MOST_CHARACTERS = 10, 50, 1000


def write_summary(matrix: Matrix | None, gate: GateReport | None, errors: Sequence[str]) -> list[str]:
    """Returns what went wrong, if anything."""
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if not path or not (matrix or errors):
        return []
    try:
        with open(path, "a", encoding="utf-8") as file:
            file.write(job_summary(matrix, gate, errors))
    except OSError as error:
        return [f"cannot write the job summary {path}: {error.strerror}."]
    return []


def job_summary(matrix: Matrix | None, gate: GateReport | None, errors: Sequence[str]) -> str:
    blocks = [f"### amdgpu{': ' + markdown_text(terminal.describe(matrix.environment)) if matrix else ''}"]
    blocks += [f"**Error:** {markdown_text(masked(error))}" for error in errors]
    if matrix and gate:
        marks = [*caveats(matrix), "" if matrix.complete else terminal.INCOMPLETE]
        blocks += [f"**{mark}**" for mark in marks if mark]
        matrix = as_far_as_shown(matrix)
        found = findings(matrix)
        blocks.append(markdown_text(headline(matrix, found)))
        if rows := [(name, verdict, "; ".join(reasons)) for name, verdict, reasons in predictions.verdicts(matrix)]:
            blocks.append(_table("Predicted", ("Test", "Prediction", "Because of"), rows))
        for heading, group in sections(predictions.unexplained(found, matrix)).items():
            listed = [(f.severity, f.title, len(f.cells), f"{f.advice} {f.link}", f.id) for f in group]
            blocks.append(_table(heading, ("Severity", "Finding", "Cells", "What to do", "Id"), listed))
        blocks.append("\n".join(f"- {markdown_text(line)}" for line in (*terminal.totals(matrix), *gate.notices())))
        blocks += [_table(heading, ("Cell", "What"), rows) for heading, rows in gate.lists().items()]
    return "\n" + "\n\n".join(blocks) + "\n"


def _table(heading: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"#### {markdown_text(heading)}\n", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    for row in rows[:_MOST_ROWS]:
        lines.append(f"| {' | '.join(markdown_text(str(value)[:_MOST_CHARACTERS]) for value in row)} |")
    if len(rows) > _MOST_ROWS:
        lines.append(f"\nAnd {len(rows) - _MOST_ROWS:,} more.")
    return "\n".join(lines)


def annotations(
    matrix: Matrix | None, regressions: Mapping[str, str], failures: Mapping[str, Place], errors: Sequence[str]
) -> list[str]:
    """Returns the workflow commands that mark a run's errors and failures. Outside GitHub Actions there are none."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return []
    lines = [_annotation("amdgpu", masked(error), None) for error in errors]
    if matrix is None:
        return lines
    failed = [cell for cell in matrix.cells if cell.id in failures or cell.id in regressions]
    for cell in sorted(failed, key=lambda cell: failures.get(cell.id) is None)[:_MOST_ANNOTATIONS]:
        sites = cell.notes if cell.status == "pass" else []
        parts = [regressions.get(cell.id, ""), cell.detail[:_MOST_CHARACTERS], cell.hint, *sites[:5]]
        parts += explanations(cell)
        message = "\n".join(filter(None, [*parts, CAVEATS.get(matrix.evidence)]))
        lines.append(_annotation(f"amdgpu: {cell.id}", message, failures.get(cell.id)))
    return lines


def _annotation(title: str, message: str, place: Place) -> str:
    properties = {"title": title}
    if place:
        with contextlib.suppress(ValueError):
            file = place[0].relative_to(os.environ.get("GITHUB_WORKSPACE") or Path.cwd())
            properties = {"file": file.as_posix(), "line": str(place[1]), **properties}
    escaped = (f"{name}={_data(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items())
    return f"::error {','.join(escaped)}::{_data(message)}"


def _data(text: str) -> str:
    return "%0A".join(without_commands(line.replace("%", "%25")) for line in text.splitlines())
