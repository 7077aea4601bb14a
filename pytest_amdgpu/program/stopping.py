"""Decides when a program has shown all that it is going to: it only repeats itself, or it is a server with no work."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from pytest_amdgpu.program import messages as m

PATIENCE, LONG_PATIENCE = 30, 120
"""The seconds for which a program may repeat itself. It gets the longer time while there is reason to wait."""
_LEAST_STEPS = 12
"""That many show a leak."""
_MOST_STEPS_WHILE_GROWING = 400
_LONGEST_PAUSE = 10
"""More time than this between two calls is other work, such as a download, and no repetition."""
_IDLE_SHARE, _SAMPLING_SECONDS = 0.1, 2
_SIGNS = {
    m.TRAINING: r"\.backward\(|\.fit\(|\.train\(\)|Trainer",
    m.EVALUATION: r"no_grad|inference_mode|\.eval\(\)|evaluat|validat|\.generate\(",
}


def expected_phases(program: m.Program) -> list[str]:
    """Those that its script seems to have. Where there is no script to read, it may have any."""
    with contextlib.suppress(OSError):
        text = Path(program.script).read_bytes().decode(errors="replace")
        return [phase for phase, sign in _SIGNS.items() if re.search(sign, text)]
    return list(m.PHASES)


class Repetition:
    """Follows the work of all the program's processes."""

    def __init__(self, program: m.Program) -> None:
        self._steps_asked, self._expected = program.steps, expected_phases(program)
        self._work = self._news = self._steps = self._steps_at_news = 0
        self._worked_at: float | None = None
        self.seconds = 0.0
        """For how long it has been repeating itself."""

    def is_enough(self, processes: Sequence[m.Seen], now: float) -> bool:
        coverage = sum((seen.coverage for seen in processes), m.Coverage())
        work, steps = coverage.calls + coverage.passes + coverage.compiled_calls, sum(seen.steps for seen in processes)
        if work == self._work:
            return False
        if self._worked_at is not None:
            self.seconds += min(now - self._worked_at, _LONGEST_PAUSE)
        # With --steps, only a program that makes no step is cut short.
        if coverage.news != self._news or (self._steps_asked and steps != self._steps):
            self.seconds, self._steps_at_news = 0.0, steps
        self._work, self._news, self._steps, self._worked_at = work, coverage.news, steps, now
        repeats = steps - self._steps_at_news
        has_reason_to_wait = (
            self._steps_asked
            or not set(self._expected) <= set(coverage.phases)
            or 0 < repeats < _LEAST_STEPS
            or (any(seen.memory_is_growing for seen in processes) and repeats < _MOST_STEPS_WHILE_GROWING)
        )
        return self.seconds >= (LONG_PATIENCE if has_reason_to_wait else PATIENCE)


class Idleness:
    """Tells a server that waits for requests from a program that hangs: it listens on a port, and uses no CPU."""

    def __init__(self, pid: int, seconds: float, announce: Callable[[int], None]) -> None:
        """`pid` is that of the program's parent. `announce` gets the port, once."""
        self._parent, self.seconds, self._announce = psutil.Process(pid), seconds, announce
        self._sampled_at = self._busy_at = time.monotonic()
        self._cpu_seconds = 0.0
        self.port = 0

    def is_enough(self, worked_at: float, may_be_a_server: Callable[[], bool]) -> bool:
        now = time.monotonic()
        if now < self._sampled_at + _SAMPLING_SECONDS:
            return False
        cpu_seconds, ports = self._sample()
        is_busy = abs(cpu_seconds - self._cpu_seconds) > _IDLE_SHARE * (now - self._sampled_at)
        self._sampled_at, self._cpu_seconds = now, cpu_seconds
        if is_busy or not ports or not may_be_a_server():
            self._busy_at = now
            return False
        if not self.port:
            self.port = min(ports)
            self._announce(self.port)
        return now - max(self._busy_at, worked_at) >= self.seconds

    def _sample(self) -> tuple[float, list[int]]:
        cpu_seconds, ports = 0.0, []
        with contextlib.suppress(psutil.Error):
            for process in self._parent.children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):
                    cpu_seconds += sum(process.cpu_times()[:2])
                    ports += [x.laddr.port for x in process.net_connections("tcp") if x.status == psutil.CONN_LISTEN]
        return cpu_seconds, ports
