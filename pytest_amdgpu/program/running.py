"""The parent's side: runs a program once, under the guardian, and follows its processes until it has ended."""

import contextlib
import os
import re
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.backends import registry
from pytest_amdgpu.checks.callers import user_path
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.process import deaths, gpu_faults, lifetime
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.launching import PYTHON_VARIABLES, Program, python_command
from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.program import entry, guardian, runtime_variables
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program.call_log import LoggedCall, running_calls
from pytest_amdgpu.program.files.undo_log import FileChanges
from pytest_amdgpu.program.stopping import PATIENCE, Idleness, Repetition
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure

_LAST_LINES = 8
_POLL_SECONDS = 0.5
_ONE_VISIBLE_GPU = {"CUDA_VISIBLE_DEVICES": "0"}
"""Whatever the shell hides of real GPUs, only the program itself can hide the mapped one."""
_FATAL_ERROR = re.compile(r"(?:Fatal Python error|Windows fatal exception): (.*)")
_SIGNALS = {"Aborted": "SIGABRT", "Segmentation fault": "SIGSEGV", "Bus error": "SIGBUS"}
_IN_A_REFERENCE = re.compile(r"pytest_amdgpu.checks.parity.reference_thread.py\", line \d+ in job")


@dataclass(frozen=True)
class Result:
    """What came of a program's run."""

    request: m.Request
    processes: list[m.Seen]
    ending: m.Ending
    ran_to_its_end: bool
    """A prediction does, past its blockers."""
    stop: str
    """Why we stopped it, as it follows "Stopped after 20 optimizer steps". Empty if we did not."""
    port: int
    """That of a server which was left waiting."""
    announced_fallbacks: Counter[str]
    """The ops that its output names."""
    files: FileChanges
    left_running: int


class WriteScript(Task, frozen=True):
    """For a call whose process did not live to write its script. The call is not made again."""

    call: Call

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.numerics.scripts import script_for

        def write() -> Outcome:
            return Outcome(status=None, script=script_for(self.call, context.backend, compares=False))

        yield Step(write, advisory=True)


class ProgramRun:
    """Starts the user's program, relays its output, stops it if need be, and collects its processes' results."""

    def __init__(self, device: Device, timeout: float, keep_in: Path, show: Callable[[str], None]) -> None:
        """The originals of the program's files are kept in `keep_in`. `show` gets each line that it prints."""
        self._device, self._timeout, self._keep_in, self._show = device, timeout, keep_in, show
        self._lines: deque[str] = deque(maxlen=200)
        self._backend = registry.create(device.detection.request.backend, device.detection.request.profile)
        self._announced_fallbacks: Counter[str] = Counter()
        self._processes: dict[Path, m.Seen] = {}
        self._stop, self._port = "", 0
        self._hung_in: list[LoggedCall] | None = None
        self.was_interrupted = False

    def check(self, program: m.Program) -> Result:
        request = self._request(program)
        self._device.close()  # its memory is the program's
        with tempfile.TemporaryDirectory(prefix="amdgpu-", ignore_cleanup_errors=True) as name:
            self._folder = Path(name)
            (self._folder / m.REQUEST).write_bytes(msgspec.json.encode(request))
            end = self._run(request)
            processes = self._read_processes()
            ending = self._ending(processes, end)
        stop = self._stop or ("as --steps asks" if end.status is None and self._hung_in is None else "")
        facts = self._port, self._announced_fallbacks, end.files, end.left_running
        return Result(request, processes, ending, end.status == 0, "" if end.status is not None else stop, *facts)

    def _request(self, program: m.Program) -> m.Request:
        asked, opened = self._device.detection.request, self._device.detection.opened
        request = m.Request(program, asked.backend, asked.profile, opened.info, opened.device, has_bfloat16=False)
        has_bfloat16 = request.maps_cuda and self._device.dtype_outcome("bfloat16").status == "pass"
        return replace(request, has_bfloat16=has_bfloat16, workarounds=asked.workarounds)

    # While it runs

    def _run(self, request: m.Request) -> guardian.Exit:
        folder, program = self._folder, request.program
        variables = {
            **PYTHON_VARIABLES,
            "PYTHONUNBUFFERED": "1",
            **gpu_faults.unset_logging_variables(),
            **(_ONE_VISIBLE_GPU if request.maps_cuda else runtime_variables.putting_first(request.info.index)),
            **entry.variables_for(folder, self._backend.modules, request.info.imitates),
        }
        launch = guardian.Launch(list(program.command), variables, str(self._keep_in), runs_again=program.runs_again)
        (folder / guardian.LAUNCH).write_bytes(msgspec.json.encode(launch))
        command = python_command(guardian.__name__, str(folder))
        with contextlib.closing(Program(command, is_leashed=False)) as process:
            while True:
                try:
                    self._follow(process, program)
                    break
                except (KeyboardInterrupt, BrokenPipeError):  # its files have to be put back first
                    self.was_interrupted, self._show = True, lambda line: None
                    self._tell_to_stop("when it was interrupted")
        if (folder / guardian.EXIT).exists():
            return msgspec.json.decode((folder / guardian.EXIT).read_bytes(), type=guardian.Exit)
        lost = f"the process that guards its files has died. Any originals that it had kept are in {self._keep_in}."
        return guardian.Exit(None, FileChanges(), lost + deaths.with_log(self._last_output()))

    def _follow(self, process: Program, program: m.Program) -> None:
        repetition, idleness = Repetition(program), Idleness(process.pid, min(self._timeout, PATIENCE), self._invite)
        printed_at = worked_at = polled_at = time.monotonic()
        earlier: list[m.Seen] = []
        while (line := process.line(time.monotonic() + _POLL_SECONDS)) != b"":
            now = time.monotonic()
            if line:
                printed_at = now
                self._take_line(line)
            elif (self._folder / guardian.EXIT).exists():
                return
            if now < polled_at + _POLL_SECONDS or (self._folder / entry.STOP).exists():
                continue
            processes, polled_at = self._read_processes(), now
            worked_at, earlier = worked_at if processes == earlier else now, processes
            if repetition.is_enough(processes, now):
                self._tell_to_stop(f"since it had made no new call for {repetition.seconds:.0f} s")
            elif idleness.is_enough(worked_at, self._may_be_a_server) or (
                now - max(printed_at, worked_at) > self._timeout and idleness.port and self._may_be_a_server()
            ):
                self._port = idleness.port
                self._tell_to_stop(f"since it was only waiting for requests on port {idleness.port}")
            elif now - max(printed_at, worked_at) > self._timeout:
                self._hung_in = self._running_calls()
                self._tell_to_stop("")

    def _take_line(self, line: bytes) -> None:
        # Of a progress bar, only its last state.
        self._lines.append(line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2])
        # Its stdout is in this pipe too, so only a line that names an op is taken for the backend's.
        if op := self._backend.fallback_in(self._lines[-1]):
            self._announced_fallbacks[op] += 1
        if not self._lines[-1].startswith("Extension modules: "):
            self._show(self._lines[-1])

    def _invite(self, port: int) -> None:
        wait = min(self._timeout, PATIENCE)
        self._show(
            f"pytest-amdgpu: the program is listening on port {port}, so send it requests now. "
            f"The report comes after {wait:g} s without one, or on Ctrl-C."
        )

    def _may_be_a_server(self) -> bool:
        """The ranks of a distributed program listen too."""
        return not any(seen.is_distributed for seen in self._processes.values()) and not self._running_calls()

    def _running_calls(self) -> list[LoggedCall]:
        alive = (seen for seen in self._processes.values() if lifetime.is_running(seen.pid))
        return [call for seen in alive for call in running_calls(self._folder, seen.pid)]

    def _tell_to_stop(self, why: str) -> None:
        self._stop = self._stop or why
        (self._folder / entry.STOP).touch()

    def _read_processes(self) -> list[m.Seen]:
        for file in self._folder.glob(m.seen_file(Path(), "*").name):
            if not (file in self._processes and self._processes[file].has_ended):
                with contextlib.suppress(OSError):  # on Windows, while it is being replaced
                    self._processes[file] = msgspec.json.decode(file.read_bytes(), type=m.Seen)
        return sorted(self._processes.values(), key=lambda seen: (not seen.is_first, seen.pid))

    # How it ended

    def _ending(self, processes: list[m.Seen], end: guardian.Exit) -> m.Ending:
        if end.refusal:
            return m.Ending("refused", Outcome(status="not_run", detail=f"It was stopped, because {end.refusal}"))
        if death := self._death(processes, end.status):
            return death
        # A launcher only says that one of its processes has failed.
        endings = [seen.ending for seen in sorted(processes, key=lambda seen: seen.is_first) if seen.ending]
        evident = [ending for ending in endings if ending.culprit in ("device", "tool")]
        if ending := next(iter(evident or (endings if end.status else [])), None):
            return self._with_gpu_fault(ending)
        if (not_attached := self._folder / entry.NOT_ATTACHED).exists():
            why = f"One of its processes could not be checked, since {os.fsdecode(not_attached.read_bytes())}."
            return m.Ending("raised", failure(Cause.TOOL_LIMIT, f"{why} Install pytest-amdgpu there."), "tool")
        if self._hung_in is not None:
            what = f"made no progress for {self._timeout:g} s, which --amd-timeout sets"
            return self._in_call(deaths.Death("timeout", what, self._last_output(), was_on_device=False), self._hung_in)
        if end.status:
            exited = failure(
                Cause.RAISED, f"It exits with {end.status}.{deaths.with_log(self._last_output())}", "error"
            )
            return self._with_gpu_fault(m.Ending("raised", exited))
        if end.status == 0:
            return m.Ending("finished")
        has_been_told = self._stop or (self._folder / entry.STOP).exists()
        return m.Ending("stopped" if has_been_told and not self.was_interrupted else "interrupted")

    def _death(self, processes: list[m.Seen], status: int | None) -> m.Ending | None:
        """A process that the program or we have killed leaves no stack. One that crashes does."""
        stacks = {seen.pid: self._stack_of(seen.pid) for seen in processes if not seen.has_ended}
        crashed = next((pid for pid, stack in stacks.items() if _FATAL_ERROR.search(stack)), None)
        stack, log = stacks[crashed] if crashed else "\n".join(self._lines), self._last_output()
        place = deaths.place_in(stack, user_path)
        if status and lifetime.is_death(status):
            death = deaths.crash(status, log, place)
        elif crashed:
            name = _FATAL_ERROR.findall(stack)[-1].strip()
            death = deaths.Death("crash", f"died with {_SIGNALS.get(name, name)}", log, place)
        else:
            return None
        calls = [call for pid in ([crashed] if crashed else stacks) for call in running_calls(self._folder, pid)]
        if _IN_A_REFERENCE.search(stack):
            detail = f"The CPU's reference for {calls[0] if calls else 'a call'} ended the process."
            return m.Ending("died", failure(Cause.PROCESS_DIED, detail, "crash"), "tool")
        return self._in_call(death, calls)

    def _stack_of(self, pid: int) -> str:
        with contextlib.suppress(OSError):
            return m.stack_file(self._folder, pid).read_bytes().decode(errors="replace")
        return ""

    def _in_call(self, death: deaths.Death, calls: list[LoggedCall]) -> m.Ending:
        outcome = death.outcome()
        if calls:
            headline, _, log = outcome.detail.partition("\n")
            where = "" if death.place else f", first made at {calls[0].place}"
            detail = f"{headline}\nThe call was {calls[0]}{where}.\n{log}".rstrip()
            written = self._device.supervisor.run(WriteScript(calls[0].call), confirm=False).outcomes
            outcome = replace(outcome, detail=detail, script=written[0].script if written else "")
        return self._with_gpu_fault(m.Ending("died", outcome))

    def _with_gpu_fault(self, ending: m.Ending) -> m.Ending:
        """The device is to blame if the driver's log names a fault."""
        if not ending.failure or not gpu_faults.fault_in(log := self._last_output()):
            return ending
        return replace(ending, failure=deaths.with_gpu_fault(ending.failure, log), culprit="device")

    def _last_output(self) -> str:
        return deaths.last_output("\n".join(self._lines), _LAST_LINES, most_frames=0)
