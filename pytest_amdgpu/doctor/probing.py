"""The parent's side of a probe: starts the child, and records how far it got."""

import contextlib
import re
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

import msgspec

from pytest_amdgpu.doctor.facts import IMPORT_TORCH, Build, Gpu, HipCard, Probe, Step
from pytest_amdgpu.doctor.reports import MARK, Report
from pytest_amdgpu.process.launching import PYTHON_VARIABLES, Program, python_command
from pytest_amdgpu.process.lifetime import describe_exit

# A cold disk slows the import, and MIOpen compiles its kernels on first use.
_SLOW_STEPS, _PATIENCE = (IMPORT_TORCH, "convolution", "batchnorm", "backward"), 4
_LEAST_START_SECONDS = 20
_LOG_LINES, _LINE_LENGTH = 12, 400
_PYTHON_STACK = re.compile(r'Extension modules: |  File "|(Current thread|Thread|Stack) .*most recent call first')


@dataclass
class Result:
    probe: Probe = field(default_factory=Probe)
    build: Build | None = None
    adapters: list[Gpu] = field(default_factory=list)
    hip_cards: list[HipCard] = field(default_factory=list)


def run_child(
    task: str, seconds: float, spare_rocm: bool = False, variables: Mapping[str, str] | None = None
) -> Result:
    """`seconds` is the limit for each step. With `spare_rocm`, the child launches no ROCm kernel."""
    command = python_command("pytest_amdgpu.doctor.child", task, str(spare_rocm))
    with contextlib.ExitStack() as cleanup:
        settings = {**PYTHON_VARIABLES, "CUDA_CACHE_DISABLE": "1", **(variables or {})}
        with contextlib.suppress(OSError):  # Mesa and PoCL would leave their caches in the home folder
            settings["XDG_CACHE_HOME"] = cleanup.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        try:
            program = cleanup.enter_context(contextlib.closing(Program(command, settings)))
        except OSError as error:
            return Result(Probe([Step("start Python", "error", str(error))]))
        return _follow(program, seconds)


def _follow(program: Program, seconds: float) -> Result:
    result = Result()
    log: deque[str] = deque(maxlen=_LOG_LINES)
    step, limit = "start Python", max(seconds, _LEAST_START_SECONDS)
    deadline = time.monotonic() + limit
    while line := program.line(deadline):
        if not (report := _report_in(line)):
            text = line.decode(errors="replace").replace("\0", "").rstrip()
            if text and not _PYTHON_STACK.match(text):
                log.append(text[:_LINE_LENGTH])
        elif report.done:
            return result
        elif report.starting:
            step, limit = report.starting, seconds * (_PATIENCE if report.starting in _SLOW_STEPS else 1)
            deadline = time.monotonic() + limit
            log.clear()
        else:
            _record(report, result, log)
    status = program.exit_status(deadline)
    if status is None:
        last = Step(step, "timeout", f"no answer in {limit:g} s")
    else:
        last = Step(step, "crash", f"the process died with {describe_exit(status)}")
    result.probe.steps.append(_with_log(last, log))
    return result


def _report_in(line: bytes) -> Report | None:
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(line.partition(MARK)[2], type=Report)
    return None


def _record(report: Report, result: Result, log: Iterable[str]) -> None:
    if report.finished:
        result.probe.steps.append(_with_log(report.finished, log))
    if report.chosen is not None:
        result.probe.chosen = report.chosen
    result.build = report.build or result.build
    result.adapters += report.adapters
    result.hip_cards += report.hip_cards
    result.probe.devices += report.devices
    result.probe.cudnn.update(report.cudnn)


def _with_log(step: Step, log: Iterable[str]) -> Step:
    return step if step.status == "pass" else msgspec.structs.replace(step, detail="\n".join([step.detail, *log]))
