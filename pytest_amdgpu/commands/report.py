"""Builds a static site from matrices."""

import argparse
import itertools
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.report.console import show
from pytest_amdgpu.report.inputs import add_incomplete_option, expand, load
from pytest_amdgpu.report.site.build import DEFAULT_TITLE, build
from pytest_amdgpu.report.site.output import published_runs
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.document import Matrix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `pytest-amdgpu report`."""
    parser.add_argument("matrices", metavar="MATRIX", type=Path, nargs="+", help="matrix.json files, or their folders")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the folder for the site")
    parser.add_argument("--title", default=DEFAULT_TITLE, help="the site's heading (default: %(default)s)")
    add_incomplete_option(parser)


def run(arguments: argparse.Namespace) -> int:
    """Builds the site from the given matrices and those that it has published before."""
    matrices = (load(path, arguments.allow_incomplete) for path in expand(arguments.matrices))
    published = published_runs(arguments.out)  # the site may hold the last copy of them
    columns = build(itertools.chain(map(_load_published, published), matrices), arguments.out, arguments.title)
    lines = [
        f"- {column.environment.backend} on {column.environment.device_name} [{column.label}]: "
        f"{counted(len(column.results), 'cell')} from {counted(len(column.runs), 'run')}"
        for column in columns
    ]
    if published:
        kept = counted(len(published), "run")
        lines.append(f"Kept {kept} from the earlier site. To drop one, delete its folder in {arguments.out / 'runs'}.")
    show([*lines, f"Open {arguments.out / 'index.html'}. Beside it are matrix.md, matrix.csv, badges/ and index.json."])
    return 0


def _load_published(path: Path) -> Matrix:
    try:
        return load(path, allow_incomplete=True)
    except SetupError as error:
        raise SetupError(f"{error} To build the site without that run, move {path.parent} away.") from None
