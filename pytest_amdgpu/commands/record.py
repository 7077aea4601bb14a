"""Saves a program's distinct calls, with no data, for replay on another machine."""

import argparse
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.commands.check import parse_with_program, step_count
from pytest_amdgpu.commands.pytest_runner import parser_for
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.numerics.recording import MOST_CALLS, RecordedCall, Recording, read_recording, write_recording
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.hardware import Hardware
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.program import runtime_variables, wording
from pytest_amdgpu.program.recording_run import RecordingRun
from pytest_amdgpu.program.running import Result
from pytest_amdgpu.program.starting import program_from
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.session.settings import time_limit

_BACKENDS = ("cuda", "rocm", "cpu")
_KEPT_FILES = Path("amd-report", "files")
_FAILED, _INTERRUPTED, _NOTHING_RECORDED = 1, 2, 5


def main(argv: Sequence[str]) -> int:
    """Runs `pytest-amdgpu record` on the program that the arguments name, and returns the exit status."""
    given, words = parse_with_program(_parser(), argv)
    if given.fake and given.amd_backend not in (None, "cpu"):
        raise SetupError("--fake runs on the CPU. Leave --amd-backend out.")
    output, timeout = Path(given.output).expanduser(), time_limit(given.amd_timeout)
    _require_replaceable(output)
    program = replace(program_from(words, given.steps), fakes_values=given.fake, runs_again=given.fake)
    # Compiled code would hide its calls.
    os.environ.update(runtime_variables.set_by(Path(program.script)), TORCHDYNAMO_DISABLE="1")
    with contextlib.closing(Hardware(Open("", None, any_vendor=True))) as hardware:
        device = _first_device(hardware, ["cpu"] if given.fake else [given.amd_backend] if given.amd_backend else [])
        run = RecordingRun(device, timeout, _KEPT_FILES.absolute(), _show)
        result = run.check(program)
    for note in wording.file_notes(result):
        _show(f"Files: {note}")
    is_whole = result.ending.how in ("finished", "stopped")
    if not is_whole:
        _show(f"FAILED: {program.name} {_how_it_ended(result)}")
    if run.calls:
        # What an earlier run recorded in full is worth more than a part.
        _save(
            run.calls, output if is_whole else output.with_name(f"{output.stem}-partial{output.suffix}"), device, result
        )
    else:
        _show(f"NOTHING RECORDED: {program.name} made no call of PyTorch's on {device.detection.opened.device}.")
    if not is_whole:
        return _INTERRUPTED if result.ending.how == "interrupted" else _FAILED
    return 0 if run.calls else _NOTHING_RECORDED


def _parser() -> argparse.ArgumentParser:
    parser = parser_for(
        "record",
        "[OPTIONS] (SCRIPT | NOTEBOOK | COMMAND | -m MODULE) [ARGS...]",
        "Runs a program, and saves the op, shapes, strides, dtypes and arguments of each distinct call. "
        "No tensor's values are saved. `pytest-amdgpu run --amd-calls=FILE` replays the file on a GPU.",
    )
    add = parser.add_argument
    add("-o", "--output", "--amd-calls", metavar="FILE", default="amd-calls.json", help="default amd-calls.json")
    add("--fake", action="store_true", help="compute no large call, so that a model too big for this machine can run")
    steps = "stop after this many optimizer steps, or calls of a model (default: once it makes no new call)"
    add("--steps", metavar="N", type=step_count, help=steps)
    add("--amd-backend", choices=_BACKENDS, help="where it runs (default: the first of these that is there)")
    add("--amd-timeout", metavar="SECONDS", default="600", help="how long it may make no progress (default 600)")
    return parser


def _require_replaceable(output: Path) -> None:
    """Before the program runs, so that neither its time nor another file is lost."""
    if not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise SetupError(f"cannot write {output}: {output.parent} is not a writable folder. Give another --output.")
    if output.exists() and (output.is_dir() or output.stat().st_size):
        try:
            read_recording(output)
        except SetupError:
            raise SetupError(f"{output} exists and is not a recording. Remove it, or give another --output.") from None


def _first_device(hardware: Hardware, backends: Sequence[str]) -> Device:
    *preferred, last = backends or _BACKENDS
    for backend in preferred:
        with contextlib.suppress(SetupError):
            return hardware.find(backend)
    return hardware.find(last)


def _how_it_ended(result: Result) -> str:
    failure = result.ending.failure
    reason = failure.detail.partition("\n")[0] if failure else "It was interrupted."
    return f"did not run to its end, so it may have more calls. {reason}"


def _save(calls: list[Call], path: Path, device: Device, result: Result) -> None:
    versions = {"torch": device.detection.environment().torch}
    try:
        write_recording(path, Recording(versions=versions, calls=list(map(RecordedCall, calls[:MOST_CALLS]))))
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}. Give another --output.") from None
    if result.stop:
        _show(f"It was stopped {result.stop}.")
    if len(calls) > MOST_CALLS:
        _show(f"It made {len(calls):,} distinct calls, and a file holds only the first {MOST_CALLS:,}.")
    what = f"{counted(min(len(calls), MOST_CALLS), 'distinct call')} of {counted(len({c.name for c in calls}), 'op')}"
    where = "with fake values" if result.request.program.fakes_values else f"on {result.request.info.name}"
    _show(f"Recorded {what} {where}, and saved them in {path}.")
    _show(f"To replay them on a GPU: pytest-amdgpu run --amd-calls={path}")


def _show(line: str) -> None:
    print(for_terminal(line), flush=True)
