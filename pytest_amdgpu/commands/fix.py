"""Finds and verifies a workaround for each failing call of a program or a matrix, and writes them to a file."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import write_atomically
from pytest_amdgpu.commands.check import parse_with_program, step_count
from pytest_amdgpu.commands.exec import wanted_device
from pytest_amdgpu.commands.pytest_runner import add_amd_options, parser_for
from pytest_amdgpu.process.worker import DEFAULT_TIMEOUT
from pytest_amdgpu.program import runtime_variables
from pytest_amdgpu.program import wording as program_wording
from pytest_amdgpu.program.executing import device_for
from pytest_amdgpu.program.messages import Program
from pytest_amdgpu.program.starting import program_from
from pytest_amdgpu.program.verdict import judge
from pytest_amdgpu.report import terminal
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.titles import listed
from pytest_amdgpu.results.storage import encode, read_matrix
from pytest_amdgpu.session.settings import time_limit
from pytest_amdgpu.workarounds import directml, wording
from pytest_amdgpu.workarounds.rules import DEFAULT_FILE, Rule, Workarounds, read_workarounds, write_workarounds

if TYPE_CHECKING:
    from pytest_amdgpu.workarounds.search import Search

_FIXED, _NOT_FIXED, _NOTHING_CHECKED = 0, 1, 4
_QUIET_SECONDS = 600


def main(argv: Sequence[str]) -> int:
    """Runs `pytest-amdgpu fix` on a program or a matrix, and returns the exit status."""
    given, words = parse_with_program(_parser(), argv)
    matrix_file = _matrix_file(words)
    subject = read_matrix(matrix_file) if matrix_file else program_from(words, given.steps)
    file = Path(given.amd_workarounds).expanduser()
    if not file.parent.is_dir():
        raise SetupError(f"--amd-workarounds: there is no folder {file.parent}. Make it, or give another file.")
    earlier = read_workarounds(file) if os.path.lexists(file) else Workarounds()
    timeout = time_limit(given.amd_timeout[-1]) if given.amd_timeout else None
    wanted = replace(wanted_device(given), workarounds=Workarounds().encoded())
    if isinstance(subject, Program):
        os.environ.update(runtime_variables.set_by(Path(subject.script)))
    elif not wanted.backend and ":" not in subject.environment.backend:
        wanted.backend = subject.environment.backend
    with (
        device_for(earlier, file, wanted, timeout or DEFAULT_TIMEOUT) as device,
        tempfile.TemporaryDirectory(prefix="amdgpu-", ignore_cleanup_errors=True) as folder,
    ):
        from pytest_amdgpu.workarounds.search import Search  # it imports torch, which may be missing until here

        info, environment = device.detection.opened.info, device.detection.environment()
        if info.computes_nothing:
            raise SetupError(
                f"{info.name} computes nothing, so no workaround can be verified on it. Use a real device."
            )
        _show(
            *terminal.header(environment, info.evidence, {}),
            directml.NOTICE * directml.is_covered(device.backend, info),
        )
        search = Search(device)
        dropped = search.keep_needed(earlier.rules, is_same_setup=not earlier.staleness(environment, file))
        if isinstance(subject, Program):
            status, remarks = _fix_program(subject, search, Path(folder), given, timeout or _QUIET_SECONDS)
        else:
            assert matrix_file
            status, remarks = _fix_matrix(subject, matrix_file, search, Path(folder))
    if status == _NOTHING_CHECKED:
        _show(*remarks)
        return status
    _show(*_found(search, earlier, dropped), *remarks)
    write_workarounds(file, Workarounds.made_on(environment, tuple(search.rules)))
    option = "" if given.amd_workarounds == DEFAULT_FILE else f" --amd-workarounds={file}"
    _show(
        f"Wrote {counted(len(search.rules), 'rule')} to {file}. `pytest-amdgpu exec{option} PROGRAM` applies the file."
    )
    return _NOT_FIXED if search.unfixed else status


def _parser() -> argparse.ArgumentParser:
    parser = parser_for(
        "fix",
        "[OPTIONS] (SCRIPT | NOTEBOOK | COMMAND | -m MODULE | MATRIX) [ARGS...]",
        "Finds a workaround for each call that the device gets wrong, verifies it, and writes it down for `exec`.",
    )
    steps = "stop after this many optimizer steps, or calls of a model (default: once it makes no new call)"
    parser.add_argument("--steps", metavar="N", type=step_count, help=steps)
    add_amd_options(parser, ("backend", "device", "any_vendor", "timeout"))
    text = f"the file to write or to bring up to date (default {DEFAULT_FILE})"
    parser.add_argument("--amd-workarounds", metavar="FILE", default=DEFAULT_FILE, help=text)
    text = "where the originals of the files that the program replaces are kept (default amd-report)"
    parser.add_argument("--amd-report", metavar="DIR", type=Path, default=Path("amd-report"), help=text)
    return parser


def _matrix_file(words: list[str]) -> Path | None:
    path = Path(words[0])
    file = path / "matrix.json" if (path / "matrix.json").is_file() and not (path / "__main__.py").exists() else path
    if file.suffix != ".json":
        return None
    if words[1:]:
        raise SetupError(f"{words[1]} comes after the matrix, which takes no arguments. Put options before {path}.")
    return file


def _fix_program(
    program: Program, search: Search, folder: Path, given: argparse.Namespace, timeout: float
) -> tuple[int, list[str]]:
    from pytest_amdgpu.program.fixing import fix_program

    result = fix_program(program, search, folder, given.amd_report.absolute() / "files", timeout, _show_output)
    verdict = judge(result, None)
    remarks = [f"Files: {note}" for note in program_wording.file_notes(result)]
    if verdict.nothing_checked and not search.rules and not search.unfixed and not result.ending.failure:
        return _NOTHING_CHECKED, [f"Nothing was checked: the program {verdict.nothing_checked}", *remarks]
    remarks += [note for outcome in verdict.outcomes for note in outcome.notes if note.startswith("Not checked")]
    remarks.append(f"Checked {counted(verdict.coverage.checked, 'distinct call')} of {program.name}.")
    if left := [x for x in verdict.failures if x.family not in ("wrong ops", "ending")]:
        kinds = ", ".join(dict.fromkeys(x.family for x in left))
        remarks.append(f"Other problems remain: {kinds}. For details, run `check` in place of `fix`.")
    if result.ending.failure:
        again = " Run `fix` again to go on from there with these rules." if search.rules else ""
        remarks.append(f"NOT FIXED: the program did not reach its end.{again}\n{verdict.outcomes[-1].detail}")
    return _NOT_FIXED if result.ending.failure or any(x.family == "compiled" for x in left) else _FIXED, remarks


def _fix_matrix(matrix: Matrix, file: Path, search: Search, folder: Path) -> tuple[int, list[str]]:
    from pytest_amdgpu.suites.ops.fixing import failing_cells, fix_cell

    if matrix.environment.backend != search.device.backend:
        raise SetupError(
            f"{file} was measured on the backend {matrix.environment.backend!r:.60}, and this is "
            f"{search.device.backend}. Workarounds are verified on the device, so select that backend."
        )
    failing, advice, left = failing_cells(matrix), {}, []
    for number, cell in enumerate(failing):
        rules = fix_cell(cell, matrix, search, folder / str(number))
        _show(f"{cell.id}: {'still fails' if rules is None else 'passes now'}")
        left += [cell.id] * (rules is None)
        if rules:
            routes = " ".join(f"{rule.ops[0]}: {wording.described(rule)}" for rule in rules)
            advice[cell.id] = f"{routes} `pytest-amdgpu fix` verified that on the device."
    remarks = [f"{len(failing) - len(left)} of {counted(len(failing), 'failing test')} pass now."]
    if advice:
        cells = [
            replace(cell, metrics=cell.metrics | {"workaround": advice[cell.id]}) if cell.id in advice else cell
            for cell in matrix.cells
        ]
        try:
            write_atomically(file, encode(replace(matrix, cells=cells)))
            remarks.append(f"The findings of {file} now give the verified workarounds. Its results are as they were.")
        except OSError as error:
            remarks.append(f"The verified workarounds could not be noted in {file}: {error.strerror}.")
    return (_NOT_FIXED, [*remarks, f"NOT FIXED: {listed(left, 10)}."]) if left else (_FIXED, remarks)


def _found(search: Search, earlier: Workarounds, dropped: list[Rule]) -> list[str]:
    lines = [f"Dropped the rule for {rule.ops[0]}, which is no longer needed." for rule in dropped]
    for rule in search.rules:
        lines += [
            f"{'Kept' if rule in earlier.rules else 'Fixed'}: {rule.finding.detail if rule.finding else rule.ops[0]}",
            f"  {wording.described(rule)} {rule.cost}",
        ]
    for each in search.unfixed:
        place = f", at {each.failure.place}" if each.failure.place else ""
        lines += [f"NOT FIXED: {each.failure.detail}{place}", f"  The call is {each.failure.call}.", f"  {each.why}"]
    return lines or ["No call needs a workaround of its own."]


def _show(*lines: str) -> None:
    for line in filter(None, lines):
        _show_output(line)


def _show_output(line: str) -> None:
    print(for_terminal(line), flush=True)
