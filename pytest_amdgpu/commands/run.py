"""Runs the curated suites through pytest."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_amdgpu import options

_LAST_FAILED = ("--lf", "--last-failed")
_WIDTH = 110


def run_suites(arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        _help().print_help()
        return 0
    # The folder's conftest and ini files could add fixtures, filters or options that change the results.
    ini = Path(__file__).parents[1] / "shielded.ini"
    shield = [f"--config-file={ini}", f"--rootdir={Path.cwd()}", "--noconftest", "-p", "no:cacheprovider"]
    # The report knows what failed, so no cache is left in the folder.
    given = ["--amd-rerun=last-failed" if argument in _LAST_FAILED else argument for argument in arguments]
    return int(pytest.main([*shield, *given]))


def _help() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "pytest-amdgpu run",
        "%(prog)s [OPTIONS]",
        "Runs the curated suites, and writes matrix.html and matrix.json.",
        "pytest's own options apply too, such as -k backward, -x and -n 4. `pytest --help` lists them.",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=32, width=_WIDTH),
        add_help=False,
    )
    for flag, metavar, text in options.for_suites():
        if metavar:
            parser.add_argument(flag, metavar=metavar, help=text)
        else:
            parser.add_argument(flag, action="store_true", help=text)
    parser.add_argument(
        "--lf", action="store_true", help="measure again what failed last time; everything if nothing did"
    )
    return parser
