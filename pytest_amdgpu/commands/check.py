"""Runs a program as it is on the device, under the checks."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.commands.pytest_runner import QUIET, add_amd_options, amd_arguments, parser_for, run_pytest
from pytest_amdgpu.program.messages import USUAL_STEPS, Program
from pytest_amdgpu.results.secrets import note_arguments
from pytest_amdgpu.session.program import ProgramCheck

_OPTIONS = (
    *("backend", "device", "any_vendor", "profile", "timeout", "report"),
    *("baseline", "update_baseline", "throughput_baseline", "no_cpu_fallback", "allow_fallback"),
)


def main(argv: Sequence[str]) -> int:
    parser = parser_for(
        "check",
        "[OPTIONS] (SCRIPT | -m MODULE) [ARGS...]",
        "Runs a program as it is, with `cuda` meaning the selected device, and reports what it met there.",
    )
    steps = f"stop after this many optimizer steps, or calls of a model (default {USUAL_STEPS})"
    parser.add_argument("--steps", metavar="N", type=_count, help=steps)
    parser.add_argument("--junitxml", metavar="FILE", help="as pytest's")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="all that follows the script is the program's")
    add_amd_options(parser, _OPTIONS)
    given = parser.parse_args(argv)
    # argparse splits the program's arguments at a `--`, and drops it.
    is_module = given.module is not None
    words = argv[argv.index("-m") + 1 :] if is_module and "-m" in argv else given.module or given.script
    if not words:
        raise SetupError("check needs a program. An example is `pytest-amdgpu check train.py --lr 3e-4`.")
    if not is_module:
        _require_script(words[0])
    options = [*amd_arguments(given), *([f"--junitxml={given.junitxml}"] if given.junitxml else [])]
    note_arguments(words[1:])
    plugin = ProgramCheck(Program(words[0], is_module, tuple(words[1:]), given.steps))
    return run_pytest([*QUIET, "--capture=no", "--override-ini=amd_suite=", "--amd-backend=auto", *options], plugin)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps. Give a whole number above 0.")
    return int(text)


def _require_script(name: str) -> None:
    path = Path(name)
    if path.name.startswith("python") and path.suffix != ".py":
        raise SetupError(f"leave {name!r} out: `pytest-amdgpu check train.py` runs the script with this Python.")
    if path.suffix == ".ipynb":
        raise SetupError(f"{name} is a notebook. Make a script of it with `jupyter nbconvert --to script`.")
    if not (path.is_file() or (path / "__main__.py").is_file()):
        raise SetupError(f"there is no script {name}. Give its path, or -m and a module's name.")
