"""What every benchmark uses: one way to time a command with its peak memory, and one way to print a figure."""

import contextlib
import ctypes
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
CONFORMING_RIG = ROOT / "tests/rigs/conforming_gpu"
TOOL = (sys.executable, "-m", "pytest_amdgpu")
RUN = (*TOOL, "run", "-n0", "-q", "--tb=no", "-rN")
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS, _SAMPLE_SECONDS, _LINGER_SECONDS = 0.005, 0.05, 20


class CommandFailed(Exception):
    """A measured command ended badly, so its time would mean nothing."""


@dataclass(frozen=True)
class Usage:
    """What a command took, with all the processes that it started."""

    wall: float
    cpu: float
    """User and system seconds."""
    sizes: Sequence[int] = ()
    """Samples of the processes' memory in bytes, with shared pages counted once."""
    output: str = ""
    high_water: int = 0
    """The sum of each process's own peak, on Linux. It misses no short spike, but counts shared pages repeatedly."""

    @property
    def peak(self) -> int:
        return max(self.sizes, default=0)

    def __str__(self) -> str:
        memory = f", {self.peak >> 20:,} MiB" if self.sizes else ""
        return f"{self.wall:.3g} s, {self.cpu:.3g} CPU s{memory}"


def _size(process: psutil.Process) -> int:
    try:
        memory = process.memory_full_info()
    except psutil.Error:
        return 0
    return int(getattr(memory, "pss", memory.uss))


def _high_water(process: psutil.Process) -> int:
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
    except OSError:
        return 0
    return int(found[1]) << 10 if (found := re.search(r"VmHWM:\s*(\d+)", status)) else 0


def _children_seconds() -> float:
    if sys.platform == "win32":  # It keeps no account of children's time.
        return math.nan
    import resource

    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _measure(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> tuple[int, Usage]:
    """Runs a command, and gives its exit status and what it took. CPU seconds are complete only on Linux."""
    if sys.platform == "linux":  # Detached processes then become our children, and their time is counted as such.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    runner, sizes = psutil.Process(), []
    high_water: dict[int, int] = {}
    earlier = set(runner.children(recursive=True))

    def tree() -> list[psutil.Process]:
        return [process for process in runner.children(recursive=True) if process not in earlier]

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        cpu, start, next_sample = _children_seconds(), time.perf_counter(), 0.0
        child = subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        while child.poll() is None:
            if (now := time.perf_counter()) >= next_sample:
                sizes.append(sum(map(_size, processes := tree())))
                high_water |= {process.pid: size for process in processes if (size := _high_water(process))}
                # Reading a large process's memory is slow, and must not take a core from the command.
                next_sample = now + max(_SAMPLE_SECONDS, 4 * (time.perf_counter() - now))
            time.sleep(_POLL_SECONDS)
        wall = time.perf_counter() - start
        while left := tree():
            has_lingered = time.perf_counter() > start + wall + _LINGER_SECONDS
            for process in psutil.wait_procs(left, timeout=_SAMPLE_SECONDS)[1]:
                if has_lingered:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
        log.seek(0)
        return child.returncode, Usage(wall, _children_seconds() - cpu, sizes, log.read(), sum(high_water.values()))


@dataclass
class Bench:
    """One benchmark's run: the runner's options, a scratch folder, and the verdicts on its figures."""

    folder: Path
    rows: Sequence[str] = ("*",)
    rounds: int = 1
    clock: str = "wall"
    every: int = 12
    seed: int = 0
    verdicts: list[bool] = field(default_factory=list)
    offered: list[str] = field(default_factory=list)

    def wants(self, row: str) -> bool:
        """Whether `--rows` selects this row. `check` selects `check/small` too."""
        self.offered.append(row)
        return any(fnmatch(row, pattern) or fnmatch(row, f"{pattern}/*") for pattern in self.rows)

    def run(
        self, *command: object, statuses: Container[int] = (0,), paths: Sequence[Path] = (ROOT,), **variables: str
    ) -> Usage:
        """Times a command in the scratch folder, on one thread, with `paths` as its PYTHONPATH."""
        # On torch's default threads, a command can take twice as long beside any other process.
        ours = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, paths))}
        words = list(map(str, command))
        status, usage = _measure(words, self.folder, {**os.environ, **ours, **variables})
        if status not in statuses:
            raise CommandFailed(f"`{' '.join(words)}` exited with status {status}:\n{usage.output[-2000:]}")
        return usage

    def seconds(self, usage: Usage) -> float:
        """The time on the chosen clock."""
        return usage.cpu if self.clock == "cpu" else usage.wall

    def fastest(self, *sides: Callable[[], Usage], least_rounds: int = 1) -> list[Usage]:
        """Each side's fastest run. The sides take turns, since a machine's speed drifts."""
        rounds = [[side() for side in sides] for _ in range(max(self.rounds, least_rounds))]
        return [min(runs, key=self.seconds) for runs in zip(*rounds, strict=True)]

    def figure(self, what: str, value: float, detail: str = "", least: float = 0, most: float = math.inf) -> None:
        """Prints a figure against its target, if it has one."""
        self.verdicts.append(least <= value <= most)
        bounds = [f"at least {least:g}"] * (least > 0) + [f"at most {most:g}"] * (most < math.inf)
        target = f" (target: {' and '.join(bounds)})" if bounds else ""
        shown = f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
        line = f"{what}: {shown}{target}{'' if self.verdicts[-1] else ' MISSED'}"
        print(f"{line}\n    {detail}" if detail else line, flush=True)

    def ratio(self, what: str, usage: Usage, baseline: Usage, scale: float = 1, **target: float) -> None:
        """Prints one time as a multiple of another, on both clocks. `scale` corrects for unequal amounts of work."""
        wall, cpu = scale * usage.wall / baseline.wall, scale * usage.cpu / baseline.cpu
        detail = f"wall {wall:.2f}, CPU {cpu:.2f}: {usage} against {baseline}"
        self.figure(what, cpu if self.clock == "cpu" else wall, detail, **target)

    def fail(self, reason: str) -> None:
        """Reports something that could not be measured, which fails the run."""
        self.verdicts.append(False)
        print(f"FAILED: {reason}", flush=True)
