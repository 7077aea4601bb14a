"""What the commands that run pytest share."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_amdgpu import options
from pytest_amdgpu.base.errors import SetupError

QUIET = ("-qq", "--tb=no", "-rN", "--disable-warnings")
_WIDTH = 110


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message.rstrip('.')}. `{self.prog} --help` lists the options.")


def parser_for(command: str, usage: str, description: str, epilogue: str | None = None) -> argparse.ArgumentParser:
    """Makes a subcommand's argument parser, with the help layout that they all share."""
    return _Parser(
        f"pytest-amdgpu {command}",
        f"%(prog)s {usage}",
        description,
        epilogue,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=32, width=_WIDTH),
        allow_abbrev=False,
    )


def add_amd_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Gives a subcommand the named `--amd-` options, with the same help as they have in pytest."""
    for name in names:
        flag, metavar, text = options.described(name)
        if metavar:
            parser.add_argument(flag, metavar=metavar, help=text, action="append")
        else:
            parser.add_argument(flag, action="store_true", help=text)


def amd_arguments(given: argparse.Namespace) -> list[str]:
    """Turns the parsed `--amd-` options back into arguments for pytest, which validates them."""
    words = []
    for name, values in vars(given).items():
        if name.startswith("amd_") and values:
            flag = f"--{name.replace('_', '-')}"
            words += [flag] if values is True else [f"{flag}={value}" for value in values]
    return words


def run_pytest(arguments: Sequence[str], *plugins: object) -> int:
    """Runs pytest in this process, isolated from the project's config, and returns its exit status."""
    # The folder's conftest and ini files could add fixtures, filters or options that change the results.
    ini = Path(__file__).parents[1] / "isolated.ini"
    isolation = [f"--config-file={ini}", f"--rootdir={Path.cwd()}", "--noconftest", "-p", "no:cacheprovider"]
    return int(pytest.main([*isolation, *arguments], list(plugins)))
