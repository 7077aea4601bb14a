"""Runs the curated suites through pytest."""

from collections.abc import Sequence

from pytest_amdgpu import options
from pytest_amdgpu.commands.pytest_runner import add_amd_options, parser_for, run_pytest
from pytest_amdgpu.session.spreading import Spreading

_LAST_FAILED = ("--lf", "--last-failed")


def main(argv: Sequence[str]) -> int:
    """Runs `pytest-amdgpu run`, which hands its arguments on to pytest, and returns the exit status."""
    if {"-h", "--help"} & set(argv):
        _print_help()
        return 0
    # The report knows what failed, so no cache is left in the folder.
    arguments = ["--amd-rerun=last-failed" if argument in _LAST_FAILED else argument for argument in argv]
    return run_pytest(arguments, Spreading())


def _print_help() -> None:
    parser = parser_for(
        "run",
        "[OPTIONS]",
        "Runs the curated suites, and writes matrix.html and matrix.json.",
        "It spreads over the host's cores as far as memory allows: -n 4 sets the number of workers, and -n0 turns "
        "that off. pytest's other options apply too, such as -k backward and -x. `pytest --help` lists them.",
    )
    add_amd_options(parser, options.FOR_SUITES)
    parser.add_argument(
        "--lf", action="store_true", help="measure again what failed last time; everything if nothing did"
    )
    parser.print_help()
