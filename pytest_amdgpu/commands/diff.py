"""Lists what changed between two matrices."""

import argparse
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.report.console import show, show_json
from pytest_amdgpu.report.diff_text import DiffText
from pytest_amdgpu.report.inputs import add_incomplete_option, load
from pytest_amdgpu.results.diff import Runs, compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `pytest-amdgpu diff`."""
    parser.epilog = (
        "It exits 1 if a cell got worse: in status, in its failing cases, by a fallback, or in speed or memory."
    )
    parser.add_argument("old", metavar="OLD", type=Path, help="the earlier matrix.json, or its folder")
    parser.add_argument("new", metavar="NEW", type=Path, help="the later one")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    formats.add_argument("--json", action="store_true", help="print JSON")
    add_incomplete_option(parser)


def run(arguments: argparse.Namespace) -> int:
    """Prints the changes between two matrices, and returns 1 if anything got worse."""
    old, new = (load(path, arguments.allow_incomplete) for path in (arguments.old, arguments.new))
    difference = compare(old.cells, new.cells, Runs.of(old.run, new.run))
    text = DiffText(old, new, difference)
    if arguments.json:
        show_json(text.data())
    else:
        show(text.markdown() if arguments.markdown else text.plain())
    if not difference.compared:
        raise SetupError(
            f"{arguments.old} and {arguments.new} have no cell in common, so nothing was compared. "
            "Give two runs of the same suites."
        )
    return 1 if difference.regressions else 0
