"""The parent's side of `record`: runs a program as `check` does, and gathers the calls that its processes list."""

import msgspec

from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.program import guardian
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program.running import ProgramRun


class RecordingRun(ProgramRun):
    """A run of a program that also collects its calls.

    After `check`, `calls` has the distinct calls of all the program's processes, however it ended.
    """

    calls: list[Call]

    def _run(self, request: m.Request) -> guardian.Exit:
        folder = self._folder / m.RECORDED
        folder.mkdir()
        end = super()._run(request)
        # A last line with no end is one that a process was stopped in.
        lines = [line for file in sorted(folder.iterdir()) for line in file.read_bytes().split(b"\n")[:-1]]
        self.calls = [msgspec.json.decode(line, type=Call) for line in dict.fromkeys(lines)]
        return end
