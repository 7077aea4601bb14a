"""A child's end of its pipes."""

import os

import msgspec

from pytest_amdgpu.process import messages as m

stderr_is_scratch = False


def claim_stderr() -> None:
    """Says that this process's stderr is a scratch file, which may be read back and emptied."""
    global stderr_is_scratch
    stderr_is_scratch = True


class Channel:
    """Takes the standard streams for itself, so that nothing that a driver prints can pass for a message."""

    def __init__(self) -> None:
        self._input, self._output = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._decoder: msgspec.json.Decoder[m.Request] = msgspec.json.Decoder(m.Request)
        self._lines = open(self._input, "rb")  # noqa: SIM115
        self.write(b"\n")  # ends whatever was printed at start-up

    def send(self, event: m.Event) -> None:
        self.write(event.line())

    def write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._output, data) :]

    def receive(self) -> m.Request:
        line = self._lines.readline()
        if not line:
            os._exit(0)  # some backends crash or hang in their exit handlers
        return self._decoder.decode(line)
