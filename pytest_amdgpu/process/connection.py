"""The parent's end of the messages to and from one child process."""

import re
import time
from collections.abc import Mapping, Sequence

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process import gpu_faults
from pytest_amdgpu.process.launching import PYTHON_VARIABLES, Log, Program, python_command
from pytest_amdgpu.process.messages import Died, Event, Garbled, Request
from pytest_amdgpu.results.secrets import masked

_MOST_STRAY_LINES = 1000
_LONGEST_MESSAGE = 64 << 20
_TAIL_BYTES, _TAIL_LINES = 1 << 20, 30
_OUR_OWN_FRAMES = re.compile(
    r'^Extension modules: |^  File "(<string>|.*(pytest_amdgpu.(process|suites.ops|session)|_pytest|pluggy).)'
)


class ChildProcess:
    def __init__(self, module: str, preload: Sequence[str] = (), variables: Mapping[str, str] | None = None) -> None:
        """Runs the `main` of a module."""
        command = python_command(module, ",".join(preload))
        variables = {**PYTHON_VARIABLES, **gpu_faults.unset_logging_variables(), **(variables or {})}
        try:
            self._log = Log()
            self._program = Program(command, variables, self._log, _LONGEST_MESSAGE)
        except OSError as error:
            raise SetupError(f"cannot start a process: {error}. Free some memory, or temporary disk space.") from None
        self._decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)

    @property
    def alive(self) -> bool:
        return self._program.alive

    def send(self, request: Request) -> None:
        self._program.write(request.line())

    def receive(self, seconds: float) -> Event | None:
        """The next event, or None if there is none in time."""
        deadline = time.monotonic() + seconds
        line = self._program.line(deadline)
        while line and line.isspace():
            line = self._program.line(deadline)
        if line is None:
            return None
        if not line:
            status = self._program.exit_status()
            return Garbled("the end of the pipe") if status is None else Died(status)
        try:
            return self._decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return Garbled(repr(line[:80]))

    def first_message(self, seconds: float) -> Event | None:
        """sitecustomize and the like may print a few lines before the child owns its pipe."""
        for _ in range(_MOST_STRAY_LINES):
            if not isinstance(event := self.receive(seconds), Garbled):
                break
        return event

    def clear_log(self) -> None:
        self._log.clear()

    def log_tail(self) -> str:
        """The last lines, after the driver's first word of a fault, which the errors that follow it can bury."""
        lines = self._log.tail(_TAIL_BYTES).replace("\0", "").splitlines()
        telling = [masked(line)[:400] for line in lines if line.strip() and not _OUR_OWN_FRAMES.search(line)]
        buried = gpu_faults.fault_lines("\n".join(telling[:-_TAIL_LINES]))[:1]
        return "\n".join([*buried, *telling[-_TAIL_LINES:]]).removesuffix("\nStack (most recent call first):")

    def end(self) -> None:
        self._program.close()
        self._log.close()
