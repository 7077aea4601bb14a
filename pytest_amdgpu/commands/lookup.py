"""Says whether an op is supported."""

import argparse
from pathlib import Path

from pytest_amdgpu.errors import SetupError, unknown_name
from pytest_amdgpu.matrix.lookup import find, names_in
from pytest_amdgpu.ops.catalogue import catalogue
from pytest_amdgpu.report.console import show
from pytest_amdgpu.report.inputs import add_incomplete_option, expand, load
from pytest_amdgpu.report.lookup_text import answer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="an OpInfo, torch. or aten:: name, or a pasted warning in quotes")
    parser.add_argument(
        "matrices",
        metavar="MATRIX",
        type=Path,
        nargs="*",
        help="matrix.json files, or their folders; without any, the shipped DirectML profile answers",
    )
    parser.add_argument("--all", action="store_true", help="list every op and workload that matches")
    add_incomplete_option(parser)


def run(arguments: argparse.Namespace) -> int:
    names = names_in(arguments.op)
    if not names[0]:
        raise SetupError("OP is empty. Give a name, such as aten::lerp.Scalar_out or torch.nn.functional.gelu.")
    if arguments.matrices:
        show(_from_matrices(names, arguments))
    else:
        show(_from_profile(names, arguments.op))
    return 0


def _from_matrices(names: list[str], arguments: argparse.Namespace) -> list[str]:
    lines: list[str] = []
    known: set[str] = set()
    is_found = False
    for path in expand(arguments.matrices):
        matrix = load(path, arguments.allow_incomplete)
        known.update(name for cell in matrix.cells for name in (cell.name, *cell.aten_ops, *cell.fallback_ops))
        for name in names:
            is_found = is_found or name in catalogue() or bool(find(name, matrix.cells))
            lines += ["", *answer(name, matrix, arguments.all)]
    if not is_found:
        raise SetupError(f"{unknown_name('op', names[0], sorted(known))} No cell of these matrices tests it.")
    return lines[1:]


def _from_profile(names: list[str], query: str) -> list[str]:
    from pytest_amdgpu.prediction.answers import describe

    lines: list[str] = describe(query) or [line for name in names for line in describe(name)]
    if not lines:
        known = [*catalogue(), *(f"aten::{name}" for name in catalogue() if "." not in name)]
        raise SetupError(f"{unknown_name('op', names[0], known)} The shipped DirectML profile does not list it.")
    return lines
