"""The header and the summary that a run prints."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_amdgpu.matrix.document import Cell, Environment, Evidence, Matrix, Status
from pytest_amdgpu.matrix.origins import only_pytorch_fails
from pytest_amdgpu.matrix.storage import MATRIX_JSON
from pytest_amdgpu.matrix.summary import CAVEATS, Finding, by_origin, count_statuses, findings
from pytest_amdgpu.matrix.support import lacks
from pytest_amdgpu.report import predictions
from pytest_amdgpu.report.console import without_commands
from pytest_amdgpu.report.folder import MATRIX_HTML
from pytest_amdgpu.report.text import counted

INCOMPLETE = "INCOMPLETE: some planned cells did not run."
KNOWN_FAULTS_HEADING = "Known faults of PyTorch itself, not of the device"
_FINDINGS_SHOWN = 8


def describe(environment: Environment) -> str:
    versions = {"torch": environment.torch, **environment.versions, "driver": environment.driver}
    facts = [environment.device, environment.arch, *(f"{name} {value}" for name, value in versions.items() if value)]
    return f"{environment.backend} on {environment.device_name} ({', '.join(filter(None, facts))})"


def header(environment: Environment, evidence: Evidence, health: Mapping[str, Status]) -> list[str]:
    lines = [describe(environment)]
    if evidence in CAVEATS:
        lines.append(CAVEATS[evidence])
    if failed := [f"{probe} ({status})" for probe, status in health.items() if status != "pass"]:
        lines.append(f"The device fails these first checks: {', '.join(failed)}.")
    return [f"amdgpu: {without_commands(line)}" for line in lines]


def totals(matrix: Matrix) -> list[str]:
    """One line for each suite."""
    suites = dict.fromkeys(cell.suite for cell in matrix.cells)
    return [_suite_total(suite, [cell for cell in matrix.cells if cell.suite == suite]) for suite in suites]


def summary(matrix: Matrix, folder: Path | None, gate: Sequence[str] = ()) -> list[str]:
    lines = [describe(matrix.environment), *filter(None, [CAVEATS.get(matrix.evidence)])]
    if not matrix.complete:
        lines.append(INCOMPLETE)
    lines += totals(matrix)
    if predicted := predictions.verdicts(matrix):
        lines += predictions.lines(predicted, matrix.environment.profile)
    unexplained = [cell for cell in matrix.cells if cell.metrics.get("prediction") != predictions.BLOCKED]
    found, known = by_origin(findings(unexplained))
    found.sort(key=lambda finding: finding.status == "unsupported")
    for finding in found[:_FINDINGS_SHOWN]:
        lines += _finding(finding)
    if len(found) > _FINDINGS_SHOWN:
        lines.append(f"  ... and {len(found) - _FINDINGS_SHOWN} more causes.")
    if known:
        lines.append(f"{KNOWN_FAULTS_HEADING}. In the suites they fail only with --amd-strict:")
        lines += map(_known_fault, known)
    if flaky := [cell.id for cell in matrix.cells if cell.flaky]:
        lines.append(f"Flaky, since a failure did not recur in a fresh process: {_some(flaky)}")
    if matrix.uncatalogued_ops:
        lines.append(f"Not tested, since the catalogue lacks them: {_some(matrix.uncatalogued_ops)}")
    lines += gate
    if folder:
        lines.append(f"Report: {folder / MATRIX_HTML} and {MATRIX_JSON}")
    return [without_commands(line) for line in lines]


def _suite_total(suite: str, cells: Sequence[Cell]) -> str:
    counts = ", ".join(f"{count:,} {status}" for status, count in count_statuses(cells).items())
    remarks = {
        "ran partly on the CPU": sum(cell.placement == "fallback" for cell in cells),
        "passed but for some unsupported cases": sum(bool(lacks(cell)) for cell in cells),
        "failed only by PyTorch's own known faults": sum(map(only_pytorch_fails, cells)),
    }
    said = (f"{count:,} {remark}" for remark, count in remarks.items() if count)
    return f"{suite}: {counted(len(cells), 'cell')}: {'; '.join([counts, *said])}"


def _known_fault(finding: Finding) -> str:
    return (
        f"  {finding.known_fault}, in {counted(len(finding.cell_ids), 'cell')}: {finding.cause} {finding.link}".rstrip()
    )


def _finding(finding: Finding) -> list[str]:
    kinds = f" [{_some(finding.kinds, 2)}]" if any(finding.kinds) else ""
    return [
        f"  {finding.status} in {counted(len(finding.cell_ids), 'cell')}: {finding.cause}{kinds}",
        f"      {_some(finding.cell_ids, 2)}",
    ]


def _some(names: Sequence[str], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")
