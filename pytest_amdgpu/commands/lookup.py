"""Says whether an op is supported."""

import argparse
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.matrix.catalogue import catalogue
from pytest_amdgpu.matrix.lookup import aten_spellings, find, names_in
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
        show(_from_profile(names))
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


def _from_profile(names: list[str]) -> list[str]:
    from pytest_amdgpu.prediction.answers import describe

    answers = {name: next(filter(None, map(describe, aten_spellings(name))), []) for name in names}
    if any(answers.values()):
        return [line for name, lines in answers.items() for line in lines or [f"{name}: not in the DirectML profile"]]
    name = names[0]
    if any(f".{name}." in f".{listed}." for listed in catalogue()):
        raise SetupError(
            f"the shipped DirectML profile lists ATen ops, and {name} has none of its own. Give the aten:: name "
            "from your warning or error, or a matrix to look in."
        )
    known = [f"aten::{listed}" for listed in catalogue() if "." not in listed] if "::" in name else catalogue()
    raise SetupError(f"{unknown_name('op', name, known)} The shipped DirectML profile does not list it.")
