"""Reads how a child process ended: from its exit status or its silence, and its output, to a cause.

The worker, the isolated pytest, the doctor's child and a checked program are all read here.
"""

import contextlib
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pytest_amdgpu.process import gpu_faults
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure, general_cause
from pytest_amdgpu.results.secrets import masked

_NTSTATUS = {
    0x80000003: "STATUS_BREAKPOINT",
    0xC0000005: "STATUS_ACCESS_VIOLATION",
    0xC0000017: "STATUS_NO_MEMORY",
    0xC000001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC0000094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC00000FD: "STATUS_STACK_OVERFLOW",
    0xC0000135: "STATUS_DLL_NOT_FOUND",
    0xC0000139: "STATUS_ENTRYPOINT_NOT_FOUND",
    0xC000013A: "STATUS_CONTROL_C_EXIT",
    0xC0000142: "STATUS_DLL_INIT_FAILED",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN, which is also how abort() ends",
    0xE06D7363: "an uncaught C++ exception",
}
_LINE_LENGTH, _MOST_BURIED_LINES = 400, 3
# What Python's fault handler prints as the process dies. The innermost frame comes first.
_FRAME = re.compile(r'  File "(.*)", line (\d+) in ')
_AROUND_THE_STACK = re.compile(r"Extension modules: |(Current thread|Thread|Stack) .*most recent call first")
_OUR_OWN_FILES = re.compile(r"<string>|pytest_amdgpu.(process|suites.ops|session)|_pytest|pluggy")


@dataclass(frozen=True)
class Death:
    """How a child ended, or why we ended it."""

    kind: Literal["crash", "timeout", "lost"]
    """`lost` is for a process that lived on, but whose device no longer worked."""
    what: str
    """Completes "The process ...". For a lost device, it is the symptom."""
    log: str = ""
    """From `last_output`."""
    place: str = ""
    """From `place_in`."""
    was_on_device: bool = True
    """Whether it was waiting for the device, as far as we know. If not, a timeout says nothing of the GPU."""
    reported: Outcome | None = None
    """For a lost device, what the work itself reported."""

    @property
    def driver_reset_the_gpu(self) -> bool:
        reported = self.reported.detail if self.reported else ""
        return gpu_faults.has_reset_the_gpu("\n".join([self.what, self.log, reported]))

    @property
    def is_a_hang(self) -> bool:
        return self.kind == "timeout" or self.driver_reset_the_gpu

    @property
    def is_a_reset(self) -> bool:
        """Whether the driver reset the GPU, or the device's own work hung."""
        return self.driver_reset_the_gpu or (self.kind == "timeout" and self.was_on_device)

    def outcome(self, last_words: str = "") -> Outcome:
        """The failure, with any GPU fault as its cause. `last_words` are a backend's reason for aborting."""
        outcome = with_gpu_fault(self._as_it_ended(last_words), self.log)
        return outcome.with_metrics({gpu_faults.RESET_METRIC: True}) if self.is_a_reset else outcome

    def _as_it_ended(self, last_words: str) -> Outcome:
        if self.kind == "lost":
            own = self.reported or Outcome(status="error")
            detail = f"The device was lost: {self.what}\n{own.detail}".strip()
            return own.failed(Cause.DEVICE_LOST, detail, "mismatch" if own.status == "mismatch" else "error")
        headline = f"The process {self.what}{f': {last_words}' if last_words else ''}"
        detail = f"{headline}{f', at {self.place}' if self.place else ''}.{with_log(self.log)}"
        if self.kind == "crash":
            return failure(Cause.PROCESS_DIED, detail, "crash", headline)
        return failure(Cause.HUNG, detail, "timeout", general_cause(headline))


def crash(status: int, log: str, place: str = "") -> Death:
    """Describes a process that died with this exit status."""
    return Death("crash", f"died with {describe_exit(status)}", log, place)


def hang(seconds: float, log: str, was_on_device: bool = True) -> Death:
    """Describes a process that made no progress for so many seconds."""
    return Death("timeout", f"made no progress for {seconds:g} s", log, was_on_device=was_on_device)


def with_gpu_fault(outcome: Outcome, log: str) -> Outcome:
    """Makes a GPU hang or memory fault the cause of a failure, if its text or the driver's log names one.

    From HIP 7 on, a hang raises just as a kernel's assertion does, and only the log tells them apart.
    """
    text = f"{outcome.detail}\n{log}"
    if fault := gpu_faults.fault_in(text):
        said = "".join(f"\nThe driver said: {x}" for x in gpu_faults.fault_lines(log)[:1] if x not in outcome.detail)
        headline = "" if outcome.code == fault.code else f"{fault.value}. "
        outcome = outcome.failed(fault, f"{headline}{outcome.detail}{said}", outcome.status or "error")
    return outcome.with_metrics({gpu_faults.RESET_METRIC: True}) if gpu_faults.has_reset_the_gpu(text) else outcome


def describe_exit(returncode: int, windows: bool = sys.platform == "win32") -> str:
    if not windows and returncode < 0:
        with contextlib.suppress(ValueError):
            return signal.Signals(-returncode).name
        return f"signal {-returncode}"
    status = returncode & 0xFFFFFFFF
    if status >= 0x80000000:
        return f"0x{status:08X} ({_NTSTATUS.get(status, 'an NTSTATUS')})"
    return "exit code 3 (abort)" if windows and status == 3 else f"exit code {status}"


def last_output(output: str, most_lines: int = 30, most_frames: int = 10) -> str:
    """The end of what a child printed, and then the innermost frames of the stack that it died with.

    The driver's first words of a fault are kept too, since the errors that follow can bury them.
    """
    lines = [line for line in output.replace("\0", "").splitlines() if line.strip()]
    printed = [line for line in lines if not (_FRAME.match(line) or _AROUND_THE_STACK.match(line))]
    buried = gpu_faults.fault_lines("\n".join(printed[:-most_lines]))[:_MOST_BURIED_LINES]
    frames = [line for line in lines if _FRAME.match(line) and not _OUR_OWN_FILES.search(line)]
    return "\n".join(masked(line)[:_LINE_LENGTH] for line in [*buried, *printed[-most_lines:], *frames[:most_frames]])


def place_in(output: str, user_path: Callable[[str], str]) -> str:
    """The user's innermost line in the stack that a child died with. `user_path` is empty for others' files."""
    frames = filter(None, map(_FRAME.match, output.splitlines()))
    return next((f"{path}:{frame[2]}" for frame in frames if (path := user_path(frame[1]))), "")


def with_log(log: str) -> str:
    """Words a process's last output, to be appended to a message. It is empty if there was none."""
    return f"\nIts last output:\n{log}" if log else ""
