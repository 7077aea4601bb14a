"""The matrices that `findings`, `report`, `diff` and `lookup` are given."""

import argparse
import glob
from collections.abc import Iterable
from pathlib import Path

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.report.wording import is_predicted_speed, is_whole
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.privacy import matrix_without_secrets
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.storage import read_matrix


def add_incomplete_option(parser: argparse.ArgumentParser) -> None:
    """Gives a subcommand `--allow-incomplete`."""
    parser.add_argument(
        "--allow-incomplete", action="store_true", help="take an interrupted run or a single shard, and mark it so"
    )


def expand(paths: Iterable[Path]) -> list[Path]:
    """Windows' shells leave wildcards to the program."""
    expanded: list[Path] = []
    for path in paths:
        pattern = glob.escape(str(path)).replace("[*]", "*").replace("[?]", "?")
        matches = sorted(glob.glob(pattern)) if set("*?") & set(str(path)) else []
        expanded += map(Path, matches or [str(path)])
    return expanded


def load(path: Path, allow_incomplete: bool) -> Matrix:
    """Reads a matrix for display, with secrets masked. It refuses a partial run unless that is allowed."""
    matrix = as_far_as_shown(matrix_without_secrets(read_matrix(path)))
    if not is_whole(matrix) and not allow_incomplete:
        if matrix.complete:
            cause = f"it is only shard {matrix.run.shard}. Join the shards with `pytest-amdgpu merge`"
        else:
            cause = "some planned cells were not measured. Finish the run with --amd-resume"
        raise SetupError(f"{path} is incomplete: {cause}, or pass --allow-incomplete to use it, marked as incomplete.")
    cells = [cell for cell in matrix.cells if not is_predicted_speed(cell, matrix.evidence)]
    return msgspec.structs.replace(matrix, cells=cells)
