"""The `pytest-amdgpu` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_amdgpu import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pytest-amdgpu", description="Find out what PyTorch does on an AMD GPU.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", add_help=False, help="run the curated suites; takes pytest's options")
    commands.add_parser("schema", help="print the JSON Schema of matrix.json")
    try:
        arguments, rest = parser.parse_known_args(argv)
        if rest and arguments.command != "run":
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
    except SystemExit as stop:
        return 4 if stop.code else 0
    return _run(rest) if arguments.command == "run" else _schema()


def _run(options: Sequence[str]) -> int:
    import pytest

    # The folder's conftest and ini files could add fixtures, filters or options that change the results.
    ini = Path(__file__).with_name("shielded.ini")
    shield = ["-c", str(ini), "--rootdir", str(Path.cwd()), "--noconftest", "-p", "no:cacheprovider"]
    return int(pytest.main([*shield, *options]))


def _schema() -> int:
    import json

    from pytest_amdgpu.matrix.document import json_schema

    json.dump(json_schema(), sys.stdout, indent=1)
    return 0
