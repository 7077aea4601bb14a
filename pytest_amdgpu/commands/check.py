"""Runs a program as it is on the device, under the checks."""

import argparse
from collections.abc import Sequence

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.commands.pytest_runner import QUIET, add_amd_options, amd_arguments, parser_for, run_pytest
from pytest_amdgpu.program.starting import program_from
from pytest_amdgpu.results.secrets import note_arguments
from pytest_amdgpu.session.program import ProgramCheck
from pytest_amdgpu.session.targets import OwnCommand

_OPTIONS = (
    *("backend", "target", "device", "any_vendor", "profile", "timeout", "report"),
    *("baseline", "update_baseline", "throughput_baseline", "no_cpu_fallback", "allow_fallback", "workarounds"),
)


def main(argv: Sequence[str]) -> int:
    """Runs `pytest-amdgpu check` on the program that the arguments name, and returns the exit status."""
    parser = parser_for(
        "check",
        "[OPTIONS] (SCRIPT | NOTEBOOK | COMMAND | -m MODULE) [ARGS...]",
        "Runs a program as it is, with `cuda` meaning the selected device, and reports what it met there.",
    )
    steps = "stop after this many optimizer steps, or calls of a model (default: once it makes no new call)"
    parser.add_argument("--steps", metavar="N", type=step_count, help=steps)
    parser.add_argument("--junitxml", metavar="FILE", help="as pytest's")
    add_amd_options(parser, _OPTIONS)
    given, words = parse_with_program(parser, argv)
    options = [*amd_arguments(given), *([f"--junitxml={given.junitxml}"] if given.junitxml else [])]
    plugin = ProgramCheck(program_from(words, given.steps))
    arguments = [*QUIET, "--capture=no", "--override-ini=amd_suite=", "--amd-backend=auto", *options]
    return run_pytest(arguments, plugin, OwnCommand(["check", *argv]))


def parse_with_program(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own options, and the words from the program's name on."""
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="all that follows its name is the program's")
    given = parser.parse_args(argv)
    # argparse splits the program's arguments at a `--`, and drops it.
    is_module = given.module is not None
    words = list(argv[argv.index("-m") :] if is_module and "-m" in argv else given.program)
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise SetupError(f"it needs a program. An example is `{parser.prog} train.py --lr 3e-4`.")
    note_arguments(words[1:])
    name = " ".join(words[: 1 + is_module])
    for flag in dict.fromkeys(word.partition("=")[0] for word in words[1:]):
        if flag.startswith("--amd-"):
            raise SetupError(f"{flag} comes after {name}, so the program would get it. Put it before {name}.")
        if flag in ("--steps", "--junitxml") and flag.removeprefix("--") in vars(given):
            print(f"pytest-amdgpu: {flag} comes after {name}, so the program gets it. Ours goes before {name}.")
    return given, words


def step_count(text: str) -> int:
    """Parses the value of `--steps`."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps. Give a whole number above 0.")
    return int(text)
