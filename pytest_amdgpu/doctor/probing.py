"""The parent's side of a probe: starts the child, and records how far it got."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.doctor.facts import IMPORT_TORCH, Build, Gpu, HipGpu, Probe, Step
from pytest_amdgpu.doctor.messages import Proceed, Report
from pytest_amdgpu.process import deaths
from pytest_amdgpu.process.protocol import ChildProcess, Garbled

_CHILD = "pytest_amdgpu.doctor.child"
# A cold disk slows the import, and MIOpen compiles its kernels on first use.
_SLOW_STEPS, _PATIENCE = (IMPORT_TORCH, "convolution", "batchnorm", "backward"), 4
_LEAST_START_SECONDS = 20
_LOG_LINES = 12


@dataclass
class Result:
    probe: Probe = field(default_factory=Probe)
    build: Build | None = None
    adapters: list[Gpu] = field(default_factory=list)
    hip_gpus: list[HipGpu] = field(default_factory=list)


def run_child(
    task: str, seconds: float, spare_rocm: bool = False, variables: Mapping[str, str] | None = None
) -> Result:
    """Runs one probe in a process of its own, and returns how far it got.

    `seconds` is the limit for each step. With `spare_rocm`, the child launches no ROCm kernel.
    """
    with contextlib.ExitStack() as cleanup:
        settings, can_write = {"CUDA_CACHE_DISABLE": "1", **(variables or {})}, False
        with contextlib.suppress(OSError):  # Mesa and PoCL would leave their caches in the home folder
            settings["XDG_CACHE_HOME"] = cleanup.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
            can_write = True
        try:
            child = ChildProcess[Report](_CHILD, Report, [task, str(spare_rocm)], settings, keeps_log=can_write)
        except SetupError as error:
            return Result(Probe([Step("start Python", "error", str(error))]))
        cleanup.callback(child.close)
        return _follow(child, seconds)


def _follow(child: ChildProcess[Report], seconds: float) -> Result:
    result = Result()
    step, limit = "start Python", max(seconds, _LEAST_START_SECONDS)
    deadline = time.monotonic() + limit
    while isinstance(event := child.receive(deadline - time.monotonic()), Report | Garbled):
        if isinstance(event, Garbled):  # from sitecustomize, or a driver that has closed the pipe
            continue
        if event.done:
            return result
        if event.starting:
            step, limit = event.starting, seconds * (_PATIENCE if event.starting in _SLOW_STEPS else 1)
            deadline = time.monotonic() + limit
            child.clear_log()
            child.send(Proceed())
        else:
            _record(event, result, child)
    last = Step(step, "crash" if event else "timeout", f"the process {child.death(event, limit).what}")
    result.probe.steps.append(_with_log(last, child))
    return result


def _record(report: Report, result: Result, child: ChildProcess[Report]) -> None:
    if report.finished:
        result.probe.steps.append(_with_log(report.finished, child))
    if report.chosen is not None:
        result.probe.chosen = report.chosen
    result.build = report.build or result.build
    result.adapters += report.adapters
    result.hip_gpus += report.hip_gpus
    result.probe.devices += report.devices
    result.probe.cudnn.update(report.cudnn)


def _with_log(step: Step, child: ChildProcess[Report]) -> Step:
    if step.status == "pass":
        return step
    log = deaths.last_output(child.output(), _LOG_LINES, most_frames=0)
    return replace(step, detail=f"{step.detail}\n{log}".rstrip())
