"""Joins the matrices of a sharded run."""

import argparse
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import write_atomically
from pytest_amdgpu.report.earlier import EarlierReports
from pytest_amdgpu.report.inputs import expand
from pytest_amdgpu.report.own_files import is_matrix
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.merge import merge
from pytest_amdgpu.results.privacy import matrix_without_secrets
from pytest_amdgpu.results.storage import encode, read_matrix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `pytest-amdgpu merge`."""
    parser.add_argument("shards", metavar="SHARD", nargs="+", type=Path, help="a matrix.json, or its report folder")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="where to write the whole matrix")
    parser.add_argument("--allow-incomplete", action="store_true", help="accept gaps, and mark the result incomplete")


def run(arguments: argparse.Namespace) -> int:
    """Writes the shards' results as one matrix, and keeps any earlier one that has other results."""
    paths, out = expand(arguments.shards), arguments.out
    whole = merge([(str(path), read_matrix(path)) for path in paths], arguments.allow_incomplete)
    whole = matrix_without_secrets(whole)
    earlier = EarlierReports(out.parent)
    try:
        is_empty = out.is_file() and not out.stat().st_size  # as mktemp leaves it
        if out.exists() and not is_empty and not is_matrix(out):
            cause = "it is a folder" if out.is_dir() else "it is not a matrix, and would be overwritten"
            raise SetupError(f"cannot write {out}: {cause}. Give --out another file.")
        earlier.make_way_for(whole, out.name)
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, encode(whole))
    except OSError as error:
        raise SetupError(f"cannot write {out}: {error.strerror}. Give --out a file that can be written.") from None
    mark = "" if whole.complete else ", INCOMPLETE"
    print(f"{out}: {counted(len(whole.cells), 'cell')} from {counted(len(paths), 'file')}{mark}")
    if earlier.moved_to:
        print(f"The matrix that was there had results that this one lacks, so it was moved to {earlier.moved_to}")
    return 0
