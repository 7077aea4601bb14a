"""The parent's side: runs a program once, under the guardian, and follows it until it has ended."""

import contextlib
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.backends import registry
from pytest_amdgpu.checks.callers import user_path
from pytest_amdgpu.checks.placement import with_announced
from pytest_amdgpu.process import deaths, gpu_faults, lifetime
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.launching import PYTHON_VARIABLES, Program, python_command
from pytest_amdgpu.program import entry, guardian, runtime_variables
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program.files.undo_log import FileChanges
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure

_LAST_LINES = 8


class ProgramRun:
    def __init__(self, device: Device, timeout: float, keep_in: Path, show: Callable[[str], None]) -> None:
        """The originals of the program's files are kept in `keep_in`. `show` gets each line that it prints."""
        self._device, self._timeout, self._keep_in, self._show = device, timeout, keep_in, show
        self._lines: deque[str] = deque(maxlen=200)
        self._backend = registry.create(device.detection.request.backend, device.detection.request.profile)
        self._announced_fallbacks: Counter[str] = Counter()
        self._has_hung = False
        self.was_interrupted = False

    def check(self, program: m.Program) -> m.Seen:
        request = self._request(program)
        self._device.close()  # its memory is the program's
        with tempfile.TemporaryDirectory(prefix="amdgpu-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / m.REQUEST).write_bytes(msgspec.json.encode(request))
            (folder / m.SEEN).write_bytes(msgspec.json.encode(m.Seen()))
            end = self._run(request, folder)
            seen = msgspec.json.decode((folder / m.SEEN).read_bytes(), type=m.Seen)
        seen.outcomes = [
            with_announced(outcome, self._announced_fallbacks) if outcome.family == m.FALLBACKS else outcome
            for outcome in seen.outcomes
        ]
        if not request.checks_ops:
            is_predicted = request.info.evidence == "predicted"
            why = "a prediction computes on the CPU" if is_predicted else "this adapter computes nothing"
            seen.outcomes = [outcome for outcome in seen.outcomes if outcome.family != m.SPEED]
            seen.outcomes.append(Outcome(status=None, notes=[f"Not checked: values, overflow and speed, since {why}."]))
        seen.ran_to_its_end = end.status == 0
        return replace(seen, ending=self._ending(seen.ending, end), files=end.files, left_running=end.left_running)

    def _request(self, program: m.Program) -> m.Request:
        detection = self._device.detection
        info, maps_cuda = detection.opened.info, not detection.opened.device.startswith("cuda")
        return m.Request(
            program,
            detection.request.backend,
            detection.request.profile,
            info,
            maps_cuda,
            has_bfloat16=maps_cuda and self._device.dtype_outcome("bfloat16").status == "pass",
            checks_ops=info.evidence != "predicted" and not info.computes_nothing,
        )

    def _run(self, request: m.Request, folder: Path) -> guardian.Exit:
        variables = {
            **PYTHON_VARIABLES,
            "PYTHONUNBUFFERED": "1",
            **gpu_faults.unset_logging_variables(),
            **({} if request.maps_cuda else runtime_variables.putting_first(request.info.index)),
            **entry.variables_for(folder, self._backend.modules, request.info.imitates),
        }
        launch = guardian.Launch(request.program.command, variables, str(self._keep_in))
        (folder / guardian.LAUNCH).write_bytes(msgspec.json.encode(launch))
        command = python_command(guardian.__name__, str(folder))
        with contextlib.closing(Program(command, is_leashed=False)) as process:
            while True:
                try:
                    self._follow(process, folder)
                    break
                except (KeyboardInterrupt, BrokenPipeError):  # its files have to be put back first
                    self.was_interrupted, self._show = True, lambda line: None
                    (folder / entry.STOP).touch()
        if (folder / guardian.EXIT).exists():
            return msgspec.json.decode((folder / guardian.EXIT).read_bytes(), type=guardian.Exit)
        lost = f"the process that guards its files has died. Any originals that it had kept are in {self._keep_in}."
        return guardian.Exit(None, FileChanges(), lost + deaths.with_log(self._last_output()))

    def _follow(self, process: Program, folder: Path) -> None:
        printed = time.time()
        while (line := process.line(time.monotonic() + 0.5)) != b"":
            if line:
                printed = time.time()
                # Of a progress bar, only its last state.
                self._lines.append(line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2])
                # Its stdout is in this pipe too, so only a line that names an op is taken for the backend's.
                if op := self._backend.fallback_in(self._lines[-1]):
                    self._announced_fallbacks[op] += 1
                if not self._lines[-1].startswith("Extension modules: "):
                    self._show(self._lines[-1])
            elif (folder / guardian.EXIT).exists():
                return
            elif time.time() - max(printed, (folder / m.SEEN).stat().st_mtime) > self._timeout:
                self._has_hung |= not (folder / entry.STOP).exists()
                (folder / entry.STOP).touch()

    def _ending(self, reported: m.Ending | None, end: guardian.Exit) -> m.Ending:
        """`reported` is what the program's own process knew."""
        if end.refusal:
            return m.Ending("refused", Outcome(status="not_run", detail=f"It was stopped, because {end.refusal}"))
        if reported and reported.how != "finished" and (end.status != 0 or reported.how == "predicted"):
            return self._with_gpu_fault(reported)
        if self.was_interrupted:
            return _interrupted()
        if end.status == 0:
            return m.Ending("finished")
        if end.status is None and not self._has_hung:
            return _interrupted()
        log = self._last_output()
        if end.status is None:
            what = f"made no progress for {self._timeout:g} s, which --amd-timeout sets"
            death = deaths.Death("timeout", what, log, was_on_device=False)
        elif lifetime.is_death(end.status):
            death = deaths.crash(end.status, log, deaths.place_in("\n".join(self._lines), user_path))
        else:
            exited = failure(Cause.RAISED, f"It exits with {end.status}.{deaths.with_log(log)}", "error")
            return self._with_gpu_fault(m.Ending("raised", exited))
        return self._with_gpu_fault(m.Ending("died", death.outcome()))

    def _with_gpu_fault(self, ending: m.Ending) -> m.Ending:
        """The device is to blame if the driver's log names a fault."""
        if not ending.failure or not gpu_faults.fault_in(log := self._last_output()):
            return ending
        return replace(ending, failure=deaths.with_gpu_fault(ending.failure, log), culprit="device")

    def _last_output(self) -> str:
        return deaths.last_output("\n".join(self._lines), _LAST_LINES, most_frames=0)


def _interrupted() -> m.Ending:
    return m.Ending("interrupted", Outcome(status="not_run", detail="It was interrupted."))
