"""The parent's side: runs a program, and runs it again where that tells whose fault a failure is."""

import contextlib
import re
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.base import lifetime
from pytest_amdgpu.base.processes import PYTHON_VARIABLES, Program, python_command
from pytest_amdgpu.checks.callers import user_path
from pytest_amdgpu.matrix.causes import Cause
from pytest_amdgpu.matrix.outcomes import Outcome, failure
from pytest_amdgpu.matrix.routing import computes_nothing
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.worker.device import Device
from pytest_amdgpu.worker.gpu_faults import fault_in, has_reset_the_gpu
from pytest_amdgpu.worker.worker import with_log

_CHILD = "pytest_amdgpu.program.child"
_LAST_LINES = 8
_FRAME = re.compile(r'  File "(.*)", line (\d+) in ')
_OF_THE_FAULT_HANDLER = re.compile(r"Extension modules: |Fatal Python error|Stack \(most recent|  File \"|\s*$")


class Attempts:
    def __init__(self, device: Device, timeout: float, show: Callable[[str], None]) -> None:
        """`show` gets each line that the program prints, and what we say between them."""
        self._device, self._timeout, self._show = device, timeout, show

    def check(self, program: m.Program) -> m.Seen:
        opened, request = self._device.detection.opened, self._device.detection.request
        maps_cuda, is_predicted = not opened.device.startswith("cuda"), opened.info.evidence == "predicted"
        has_bfloat16 = maps_cuda and self._device.dtype_outcome("bfloat16").status == "pass"
        self._device.close()  # its memory is the program's
        first = m.Attempt(program, request.backend, request.profile, opened.info, maps_cuda, has_bfloat16)
        is_routing_only = computes_nothing(self._device.detection.environment())
        first = replace(first, checks_ops=not is_predicted and not is_routing_only)
        seen = self._run(first, self._show)
        if not first.checks_ops:
            why = "a prediction computes on the CPU" if is_predicted else "this adapter computes nothing"
            seen.outcomes = [outcome for outcome in seen.outcomes if outcome.family != m.SPEED]
            seen.outcomes.append(Outcome(status=None, notes=[f"Not checked: values, overflow and speed, since {why}."]))
        assert seen.ending
        if seen.ending.how == "predicted":
            return self._with_later_blockers(first, seen)
        if seen.ending.how not in ("raised", "died") or seen.ending.is_own_bug:
            return seen
        if not seen.used_device or self._fails_on_the_cpu_too(first, seen):
            return replace(seen, ending=replace(seen.ending, is_own_bug=True))
        # A death or a reset is not repeated: it may have taken the desktop with it.
        is_safe = seen.ending.how == "raised" and not has_reset_the_gpu(str(seen.ending.failure))
        return self._without_the_checker(first, seen) if is_safe and seen.was_checking else seen

    def _with_later_blockers(self, first: m.Attempt, seen: m.Seen) -> m.Seen:
        self._show("amdgpu: running it again, past that blocker, to list the rest.")
        rest = [found for found in self._run(replace(first, carries_on=True)).outcomes if "prediction" in found.metrics]
        return replace(seen, outcomes=seen.outcomes + [Outcome(status=None, metrics=found.metrics) for found in rest])

    def _fails_on_the_cpu_too(self, first: m.Attempt, seen: m.Seen) -> bool:
        if first.backend == "cpu":
            return True
        self._show("amdgpu: running it again on the CPU, as far as that failure, to tell whose it is.")
        program = replace(first.program, steps=seen.steps + 1 if seen.ending and seen.ending.how == "raised" else None)
        again = self._run(m.Attempt(program, "cpu", "", DeviceInfo(0, "CPU"), True, True, checks_ops=False))
        return bool(again.ending and seen.ending and again.ending.signature == seen.ending.signature)

    def _without_the_checker(self, first: m.Attempt, seen: m.Seen) -> m.Seen:
        """An exception under a dispatch mode is no verdict."""
        self._show("amdgpu: running it again with no op checked, in case the check caused that.")
        again = self._run(replace(first, checks_ops=False))
        checked = [outcome for outcome in seen.outcomes if outcome.family in (m.WRONG_OPS, m.OVERFLOW)]
        if again.ending and seen.ending and again.ending.signature != seen.ending.signature:
            checked[0].notes.append(f"Not checked: the ops after {seen.ending.signature}, which only the check causes.")
        return replace(again, outcomes=checked + again.outcomes)

    def _run(self, attempt: m.Attempt, show: Callable[[str], None] = lambda line: None) -> m.Seen:
        with tempfile.TemporaryDirectory(prefix="amdgpu-") as folder:
            request, answer = Path(folder, "attempt.json"), Path(folder, "seen.json")
            request.write_bytes(msgspec.json.encode(attempt))
            answer.write_bytes(msgspec.json.encode(m.Seen(used_device=True)))  # the child begins by opening it
            command = python_command(_CHILD, str(request), str(answer))
            with contextlib.closing(Program(command, {**PYTHON_VARIABLES, "PYTHONUNBUFFERED": "1"})) as child:
                status, last_lines = self._follow(child, answer, show)
            seen = msgspec.json.decode(answer.read_bytes(), type=m.Seen)
        return seen if seen.ending else replace(seen, ending=self._death(status, last_lines))

    def _follow(self, child: Program, answer: Path, show: Callable[[str], None]) -> tuple[int | None, list[str]]:
        """Returns no status if it neither printed nor computed for too long."""
        lines: deque[str] = deque(maxlen=200)
        printed = time.time()
        while (line := child.line(time.monotonic() + 1)) != b"":
            if line:
                printed = time.time()
                # Of a progress bar, only its last state.
                lines.append(line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2])
                if not lines[-1].startswith("Extension modules: "):
                    show(lines[-1])
            elif time.time() - max(printed, answer.stat().st_mtime) > self._timeout:
                return None, list(lines)
        return child.exit_status(), list(lines)

    def _death(self, status: int | None, lines: list[str]) -> m.Ending:
        if status == 0:  # by os._exit
            return m.Ending("finished")
        log = with_log("\n".join([line for line in lines if not _OF_THE_FAULT_HANDLER.match(line)][-_LAST_LINES:]))
        outcome: Outcome
        if status is None:
            detail = f"It made no progress for {self._timeout:g} s, which --amd-timeout sets.{log}"
            outcome = failure(Cause.HUNG, detail, "timeout")
        else:
            cause = f"The process died with {lifetime.describe_exit(status)}"
            outcome = failure(fault_in(log) or Cause.PROCESS_DIED, f"{cause}{_place_in(lines)}.{log}", "crash", cause)
        return m.Ending("died", outcome, outcome.cause)


def _place_in(lines: Iterable[str]) -> str:
    """From the stack that Python prints as it dies, the innermost frame first."""
    frames = filter(None, map(_FRAME.match, lines))
    return next((f", at {path}:{frame[2]}" for frame in frames if (path := user_path(frame[1]))), "")
