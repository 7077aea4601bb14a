"""Says whether an op is supported."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from pytest_amdgpu.base.dtypes import TESTED
from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.report.console import show
from pytest_amdgpu.report.inputs import add_incomplete_option, expand, load
from pytest_amdgpu.report.lookup_text import answer
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.lookup import Query, aten_spellings, find, is_in_catalogue, is_qualifier, read_query
from pytest_amdgpu.results.spellings import without_namespace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `pytest-amdgpu lookup`."""
    parser.add_argument("op", metavar="OP", help="an op, a layer or a quoted warning; a dtype or a phase may follow")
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
    """Prints what the given matrices, or else the shipped DirectML profile, say about an op."""
    # Without quotes, the float16 of `lookup conv2d float16` arrives as a matrix.
    narrowing = [path for path in arguments.matrices if is_qualifier(str(path)) and not path.exists()]
    paths = [path for path in arguments.matrices if path not in narrowing]
    query = read_query(" ".join(map(str, [arguments.op, *narrowing])))
    if not query.names:
        raise SetupError("OP is empty. Give a name, such as aten::lerp.Scalar_out or torch.nn.functional.gelu.")
    if paths:
        show(_from_matrices(query, paths, arguments))
        return 0
    lines = _from_profile(query.names)
    if query.dtypes or query.phases:
        lines.append(f"For {' '.join([*query.dtypes, *query.phases])} alone, give a matrix to look in.")
    show(lines)
    return 0


def _from_matrices(query: Query, paths: list[Path], arguments: argparse.Namespace) -> list[str]:
    lines: list[str] = []
    known: set[str] = set()
    unknown = [name for name in query.names if not is_in_catalogue(name)]
    for path in expand(paths):
        matrix = load(path, arguments.allow_incomplete)
        known.update(name for cell in matrix.cells for name in (cell.name, *cell.aten_ops, *cell.fallback_ops))
        unknown = [name for name in unknown if not find(name, matrix.cells)]
        for name in query.names:
            lines += ["", *answer(name, query, matrix, arguments.all)]
    # A pasted message may name more ops than were tested, but any other word is a slip of the hand.
    if unknown == query.names or any(not name.startswith("aten::") for name in unknown):
        raise SetupError(f"{_unknown_op(unknown[0], known)} No cell of these matrices tests it.")
    return lines[1:]


def _unknown_op(name: str, known: Iterable[str]) -> SetupError:
    """Namespaces and a layer's capitals would hide how near a name is."""
    given = without_namespace(name)
    spellings = {*map(without_namespace, known), *TESTED}
    return unknown_name("op", given.lower() if given.isalnum() else given, sorted(spellings))


def _from_profile(names: list[str]) -> list[str]:
    from pytest_amdgpu.prediction.answers import describe

    answers = {name: next(filter(None, map(describe, aten_spellings(name))), []) for name in names}
    if any(answers.values()):
        return [line for name, lines in answers.items() for line in lines or [f"{name}: not in the DirectML profile"]]
    name = names[0]
    if is_in_catalogue(name):
        raise SetupError(
            f"the shipped DirectML profile lists ATen ops, and {name} has none of its own. Give the aten:: name "
            "from your warning or error, or a matrix to look in."
        )
    known = [f"aten::{listed}" for listed in catalogue() if "." not in listed] if "::" in name else catalogue()
    raise SetupError(f"{_unknown_op(name, known)} The shipped DirectML profile does not list it.")
