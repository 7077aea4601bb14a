"""How we talk to a child process: one JSON message a line on its stdin and stdout, and its stderr in a log.

The worker, the isolated pytest and the doctor's child differ only in the messages that they exchange.
"""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process import deaths, gpu_faults
from pytest_amdgpu.process.launching import PYTHON_VARIABLES, Log, Program, python_command

_MOST_STRAY_LINES = 1000
_LONGEST_MESSAGE = 64 << 20
_TAIL_BYTES = 1 << 20


class Message(msgspec.Struct, tag=True):
    """The base of all that passes between processes, tagged with its class's name."""

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


class Died(Message):
    """Says that a process has ended, and with which exit status."""

    returncode: int


class Garbled(Message):
    """Stands for a line that was no message."""

    text: str


_Received = TypeVar("_Received", bound=Message)


class ChildProcess(Generic[_Received]):
    """The parent's end."""

    def __init__(
        self,
        module: str,
        events: Any,
        arguments: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        keeps_log: bool = True,
    ) -> None:
        """Runs the `main` of a module. `events` is the union of the messages that it may send."""
        variables = {**PYTHON_VARIABLES, **gpu_faults.unset_logging_variables(), **(variables or {})}
        try:
            self._log = Log(keeps_log)
            self._program = Program(python_command(module, *arguments), variables, self._log, _LONGEST_MESSAGE)
        except OSError as error:
            raise SetupError(f"cannot start a process: {error}. Free some memory, or temporary disk space.") from None
        self._decoder: msgspec.json.Decoder[_Received] = msgspec.json.Decoder(events)

    @property
    def alive(self) -> bool:
        return self._program.alive

    def send(self, request: Message) -> None:
        self._program.write(request.line())

    def receive(self, seconds: float) -> _Received | Died | Garbled | None:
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

    def first_message(self, seconds: float) -> _Received | Died | Garbled | None:
        """sitecustomize and the like may print a few lines before the child owns its pipe."""
        for _ in range(_MOST_STRAY_LINES):
            if not isinstance(event := self.receive(seconds), Garbled):
                break
        return event

    def clear_log(self) -> None:
        self._log.clear()

    def output(self) -> str:
        """What it has printed since the log was cleared."""
        return self._log.tail(_TAIL_BYTES)

    def death(self, event: Message | None, seconds: float) -> deaths.Death:
        """What it means to receive this event in place of the expected one, or nothing within `seconds`."""
        log = deaths.last_output(self.output())
        if event is None:
            return deaths.hang(seconds, log)
        if isinstance(event, Died):
            return deaths.crash(event.returncode, log)
        written = event.text if isinstance(event, Garbled) else event
        return deaths.Death("crash", f"wrote something that is no message ({written})", log)

    def close(self) -> None:
        self._program.close()
        self._log.close()


class Channel(Generic[_Received]):
    """The child's end. It takes stdin and stdout for itself, so nothing that a driver prints can pass for a message."""

    def __init__(self, requests: Any) -> None:
        """`requests` is the union of the messages that the parent may send."""
        self._input, self._output = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._decoder: msgspec.json.Decoder[_Received] = msgspec.json.Decoder(requests)
        self._lines = open(self._input, "rb")  # noqa: SIM115
        self.write(b"\n")  # ends whatever was printed at start-up

    def send(self, event: Message) -> None:
        self.write(event.line())

    def write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._output, data) :]

    def receive(self) -> _Received:
        line = self._lines.readline()
        if not line:
            os._exit(0)  # some backends crash or hang in their exit handlers
        return self._decoder.decode(line)
