"""The `pytest-amdgpu` command."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.version import VERSION

_USAGE_ERROR, _INTERRUPTED = 4, 2
_COMMANDS = {
    "check": "run a program that was written for CUDA, as it is, and report what it meets",
    "fix": "find and verify a workaround for each call that the device gets wrong",
    "exec": "run a program to its end, with `cuda` mapped and the workarounds on",
    "model": "test models from Hugging Face, timm or torchvision, with no code",
    "record": "save a program's distinct calls, with no data, for replay on another machine's GPU",
    "run": "run the curated suites; takes pytest's options",
    "doctor": "say why the GPU doesn't work, and the fix",
    "predict": "say what would block a function on DirectML, with no GPU",
    "findings": "list the faults in a matrix, the most serious first",
    "report": "build a static site from matrices",
    "diff": "list what changed between two matrices",
    "merge": "join the matrices of a sharded run",
    "lookup": "say whether an op is supported",
    "schema": "print the JSON Schema of matrix.json",
}
_PASS_ARGUMENTS_ON = ("check", "fix", "exec", "model", "record", "run")
"""They parse their own arguments, to pass some on."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the subcommand that the arguments name, and returns its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):  # a Windows code page can't show every device's name
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        if argv and argv[0] in _PASS_ARGUMENTS_ON:
            return int(importlib.import_module(f"pytest_amdgpu.commands.{argv[0]}").main(argv[1:]))
        arguments = _parser(argv[0] if argv else "").parse_args(argv)
        return int(arguments.run(arguments))
    except SystemExit as stop:  # argparse's
        return _USAGE_ERROR if stop.code else 0
    except SetupError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as with `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _INTERRUPTED


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pytest-amdgpu", description="Find out what PyTorch does on an AMD GPU.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in _COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text)
        if name == chosen:  # only this one is imported, so that none pays for, or breaks with, another's imports
            module = importlib.import_module(f"pytest_amdgpu.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
