"""Says why the GPU doesn't work, and the fix."""

import argparse
import os
import re
import sys
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import MOST_BYTES, decode_text
from pytest_amdgpu.doctor import render
from pytest_amdgpu.doctor.collect import collect, machine
from pytest_amdgpu.doctor.diagnosis import diagnose, read_facts
from pytest_amdgpu.doctor.explaining import explain
from pytest_amdgpu.doctor.privacy import anonymous_facts
from pytest_amdgpu.results.secrets import masked

_STANDARD_INPUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `pytest-amdgpu doctor`."""
    form = parser.add_mutually_exclusive_group()
    parser.add_argument(
        "--explain",
        nargs="?",
        const=_STANDARD_INPUT,
        metavar="TEXT",
        help="explain an error text, a log file, or with no TEXT the log on standard input",
    )
    parser.add_argument(
        "--from", dest="saved", type=Path, metavar="FILE", help="diagnose facts saved with --json or --markdown"
    )
    form.add_argument("--json", action="store_true", help="print the facts and the findings as JSON")
    form.add_argument("--markdown", action="store_true", help="print them ready for a bug report")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=30,
        metavar="SECONDS",
        help="the limit for each step of a probe (default 30); four times this for importing and compiling",
    )


def run(arguments: argparse.Namespace) -> int:
    """Prints a diagnosis, and returns 1 if no backend is usable. With `--explain`, it explains an error text."""
    if arguments.explain is not None:
        return _explain(arguments)
    saved = arguments.saved and anonymous_facts(read_facts(arguments.saved), masked)
    diagnosis = diagnose(saved or collect(arguments.timeout, _progress))
    print(
        (render.as_json if arguments.json else render.as_markdown if arguments.markdown else render.as_text)(diagnosis)
    )
    return 0 if diagnosis.usable else 1


def _explain(arguments: argparse.Namespace) -> int:
    text = _log(arguments.explain)
    if not text.strip():
        raise SetupError("there is no text to explain. Most errors go to standard error, so pipe with `2>&1 |`.")
    findings = explain(text, read_facts(arguments.saved) if arguments.saved else machine(arguments.timeout))
    if arguments.json:
        print(render.as_json({"facts": None, "findings": findings}))
    elif findings:
        print((render.findings_as_markdown if arguments.markdown else render.findings_as_text)(findings))
    else:
        print("This text holds no known error. `pytest-amdgpu doctor` checks the set-up itself.")
    return 0 if findings else 1


def _log(given: str) -> str:
    """A log may mix encodings, so unlike our own files it is read however it can be."""
    if given != _STANDARD_INPUT and not os.path.isfile(given):
        if re.fullmatch(r"\S+\.(log|txt|out|err)", given):
            raise SetupError(f"cannot read the log {given}: there is no such file. Check the path.")
        return given
    if given == _STANDARD_INPUT and (not sys.stdin or sys.stdin.isatty()):
        raise SetupError('give the error, as in --explain "TEXT", or pipe a log to standard input.')
    try:
        with sys.stdin.buffer if given == _STANDARD_INPUT else open(given, "rb") as log:
            data = log.read(MOST_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read the log {given}: {error.strerror}. Check the path.") from None
    if len(data) > MOST_BYTES:
        raise SetupError(f"the log is larger than {MOST_BYTES >> 20} MiB. Give the part around the error.")
    return decode_text(data)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < 1e6:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a time limit. Give a number of seconds, such as 120.")


def _progress(subject: str) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(f"Probing {subject}...", file=sys.stderr, flush=True)
