"""Runs a program to its end, with `cuda` mapped and the workarounds on."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.commands.check import parse_with_program
from pytest_amdgpu.commands.pytest_runner import add_amd_options, parser_for
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.program import runtime_variables
from pytest_amdgpu.program.executing import file_to_apply, make_plan, variables_for
from pytest_amdgpu.program.starting import program_from
from pytest_amdgpu.session.settings import device_index
from pytest_amdgpu.workarounds.rules import BUILT_IN, DEFAULT_FILE


def main(argv: Sequence[str]) -> int:
    """Runs `pytest-amdgpu exec`, and returns the program's own exit status."""
    parser = parser_for(
        "exec",
        "[OPTIONS] (SCRIPT | NOTEBOOK | COMMAND | -m MODULE) [ARGS...]",
        "Runs a program with `cuda` meaning the selected device, with the workarounds on and no checks. "
        "The exit status is the program's.",
    )
    add_amd_options(parser, ("backend", "device", "any_vendor"))
    text = f"by default {DEFAULT_FILE}, if the folder has one; `{BUILT_IN}` for the built-in ones alone"
    parser.add_argument("--amd-workarounds", metavar="FILE", help=text)
    given, words = parse_with_program(parser, argv)
    program, inherited = program_from(words), dict(os.environ)
    os.environ.update(runtime_variables.set_by(Path(program.script)))  # for the worker that looks for the device
    variables = inherited | variables_for(make_plan(file_to_apply(given.amd_workarounds), wanted_device(given)))
    try:
        if sys.platform != "win32":  # it takes our place, so signals and the terminal are its own
            os.execve(program.command[0], program.command, variables)
        with subprocess.Popen(program.command, env=variables) as process:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends Ctrl-C to the program too
            status = process.wait()
    except OSError as error:
        raise SetupError(f"cannot start {program.name}: {error.strerror}. Check that it is a program.") from None
    return status - (1 << 32) if status >= 1 << 31 else status  # Python's `exit` takes a signed number


def wanted_device(given: argparse.Namespace) -> Open:
    """The backend is empty unless one was given."""
    index = device_index(given.amd_device[-1]) if given.amd_device else None
    return Open(given.amd_backend[-1] if given.amd_backend else "", index, given.amd_any_vendor)
