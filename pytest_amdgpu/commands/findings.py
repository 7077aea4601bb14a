"""Lists the faults in a saved matrix."""

import argparse
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.report import finding_text, terminal
from pytest_amdgpu.report.bug_report import bug_report
from pytest_amdgpu.report.console import show, show_json
from pytest_amdgpu.report.headline import headline, ops_in_words
from pytest_amdgpu.report.inputs import load
from pytest_amdgpu.report.text import command_line, counted
from pytest_amdgpu.report.wording import caveats, is_whole
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.comparison import Counterpart
from pytest_amdgpu.results.findings.finding import Finding, find, findings
from pytest_amdgpu.results.privacy import anonymous
from pytest_amdgpu.results.summary import script_path
from pytest_amdgpu.results.support import count_levels, supports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `pytest-amdgpu findings`."""
    parser.add_argument("matrix", metavar="MATRIX", type=Path, help="a matrix.json, or its report folder")
    parser.add_argument("--against", metavar="MATRIX", type=Path, help="leave out what this other device has too")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--issue", metavar="ID", help="print this finding as a bug report; nothing is sent")


def run(arguments: argparse.Namespace) -> int:
    """Prints a matrix's findings as text or JSON, or one of them as a bug report."""
    # What an interrupted run has found is no less true.
    matrix = load(arguments.matrix, allow_incomplete=True)
    if arguments.issue is not None:
        position = (found := findings(matrix)).index(find(arguments.issue, found))
        public = anonymous(matrix)
        show(bug_report(findings(public)[position], public))
        return 0
    found = kept = findings(matrix)
    remarks: dict[str, str] = {}
    preamble = [terminal.describe(matrix.environment), *caveats(matrix)]
    preamble += [headline(matrix, found)] if is_whole(matrix) else [terminal.INCOMPLETE, headline(matrix, found)]
    preamble += filter(None, [ops_in_words(count_levels(supports(matrix).values()))])
    if arguments.against:
        other = load(arguments.against, allow_incomplete=True)
        counterpart = _counterpart(matrix, other, arguments)
        kept = [finding for finding in found if not counterpart.shares(finding)]
        remarks = {f.id: "it did not measure these cells" for f in kept if not counterpart.measured(f)}
        shared = counted(len(found) - len(kept), "finding")
        preamble.append(f"Left out: {shared} that {terminal.describe(other.environment)} has too.")
    if arguments.json:
        show_json({"findings": list(map(finding_text.as_data, kept))})
    else:
        show([*preamble, *_listing(kept, remarks, matrix, arguments.matrix)])
    return 0


def _counterpart(matrix: Matrix, other: Matrix, arguments: argparse.Namespace) -> Counterpart:
    if {cell.id for cell in matrix.cells}.isdisjoint(cell.id for cell in other.cells):
        raise SetupError(
            f"{arguments.matrix} and {arguments.against} have no cell in common, so nothing can be left out. "
            "Give two runs of the same suites."
        )
    return Counterpart(other)


def _listing(found: list[Finding], remarks: dict[str, str], matrix: Matrix, path: Path) -> list[str]:
    folder = path if path.is_dir() else path.parent
    cells = {cell.id: cell for cell in matrix.cells}
    lines = []
    for heading, group in finding_text.sections(found).items():
        lines += ["", f"{heading} ({len(group):,}):"]
        for finding in group:
            script = folder / script_path(cells[finding.example.cell])
            is_saved = finding.example.is_the_cells_own and finding.example.script and script.is_file()
            more = {"Script": str(script) if is_saved else "", "The other device": remarks.get(finding.id, "")}
            lines += ["", *finding_text.in_full(finding, more)]
    if found:
        command = command_line("pytest-amdgpu", "findings", path, "--issue", found[0].id)
        lines += ["", f"For a bug report with a script: {command}"]
    return lines
