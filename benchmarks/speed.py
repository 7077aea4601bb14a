"""The suite's speed and memory, each as a ratio to something that is measured in the same run."""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from pytest_amdgpu.process.child import NO_FORK_VARIABLE
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.process.worker import Worker
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.storage import read_matrix

FOLDER = Path(tempfile.mkdtemp(prefix="amdgpu-speed-"))
OPS = ("-m", "pytest_amdgpu", "run", "--amd-suite=ops", "-n0", "-q", "--tb=no", "-rN")
QUICK = (*OPS, "--amd-depth=quick")
TURNS = 2
ROOT, RELEASE, EVERY = Path(__file__).parents[1], "ac363af", 12
_LIST_OPS = "from pytest_amdgpu.suites.ops.catalogue import catalogue; print(*catalogue())"
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")


@dataclass(frozen=True)
class Finished:
    seconds: float
    output: str
    own_bytes: list[int]
    """The process's resident size, every half second."""
    worker_bytes: list[int]


def run(arguments: Sequence[str], python: str = sys.executable, watch: bool = False) -> Finished:
    own, workers = [], []
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = psutil.Popen([python, *arguments], cwd=FOLDER, stdout=log, stderr=subprocess.STDOUT)
        while watch and process.poll() is None:
            try:
                own.append(process.memory_info().rss)
                workers.append(max((child.memory_info().rss for child in process.children(True)), default=0))
            except psutil.Error:
                continue
            time.sleep(0.5)
        process.wait()
        seconds = time.perf_counter() - start
        log.seek(0)
        return Finished(seconds, log.read(), own, workers)


def holds(what: str, ratio: float, least: float = 0, most: float = float("inf")) -> bool:
    met = least <= ratio <= most
    target = f"at least {least}" if least else f"at most {most}"
    line = f"{what}: {ratio:.2f} (target: {target})"
    print(line if met else f"{line} MISSED")
    return met


def medians(*commands: Sequence[str], rounds: int) -> list[float]:
    """They take turns, since a machine's speed drifts."""
    times = [[run(command).seconds for command in commands] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def peer() -> tuple[float, int]:
    done = run([*PYTEST, "--noconftest", "--tb=no", "-c", os.devnull, str(Path(__file__).with_name("peer.py"))])
    samples = int(re.findall(r"samples: (\d+)", done.output)[-1])
    print(f"the peer: {samples:,} samples in {done.seconds:.0f} s")
    return done.seconds, samples


@cache
def quick(*options: str, python: str = sys.executable) -> Finished:
    done = run([*QUICK, *options], python, watch=True)
    assert read_matrix(FOLDER / "amd-report").complete, done.output
    print(f"quick {' '.join(options)[:50]}: {done.seconds:.0f} s")
    return done


def _cases_a_second() -> float:
    seconds = run([*OPS, "--amd-backend=cpu", "--amd-dtypes=float32", "--amd-cases=opinfo", "--amd-depth=full"]).seconds
    cases = sum(sum(cell.cases.values()) for cell in read_matrix(FOLDER / "amd-report").cells)
    print(f"ours: {cases:,} cases in {seconds:.0f} s")
    return cases / seconds


def samples() -> bool:
    turns = [(_cases_a_second(), *peer()) for _ in range(TURNS)]
    ratio = statistics.median(ours * seconds / count for ours, seconds, count in turns)
    return holds("cases a second, to the peer's", ratio, least=2.5)


def _on_conforming(tree: Path, rig: Path, ops: str) -> float:
    usual, os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"], os.pathsep.join(map(str, (tree, rig)))
    shutil.rmtree(FOLDER / "amd-report", ignore_errors=True)
    done = run([*OPS, "--amd-backend=lawful_gpu:sim", f"--amd-ops={ops}"])
    os.environ["PYTHONPATH"] = usual
    cases = sum(sum(cell.cases.values()) for cell in read_matrix(FOLDER / "amd-report").cells)
    print(f"{tree.name}: {cases:,} cases in {done.seconds:.0f} s; {done.output.splitlines()[-1]}")
    return cases / done.seconds


def released() -> bool:
    """Both sides run the release's own conforming device, under the name that it has there."""
    tree, installed = FOLDER / "clone", FOLDER / RELEASE
    subprocess.run(["git", "clone", "-q", "--no-checkout", ROOT, tree], check=True)
    subprocess.run(["git", "-C", tree, "checkout", "-q", RELEASE], check=True)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", installed, tree], check=True)
    listed = run(["-c", f"import sys; sys.path.insert(0, {str(installed)!r}); {_LIST_OPS}"]).output.split()
    rig, ops = tree / "tests/rigs/lawful_gpu", ",".join([name for name in listed if name in catalogue()][::EVERY])
    ratios = [_on_conforming(ROOT, rig, ops) / _on_conforming(installed, rig, ops) for _ in range(TURNS)]
    return holds(f"cases a second, to {RELEASE}'s", statistics.median(ratios), least=1.5)


def all_dtypes() -> bool:
    return holds("quick in all dtypes, to the peer's float32", quick("--amd-backend=cpu").seconds / peer()[0], most=1)


def crash() -> bool:
    def restart_share(variables: dict[str, str]) -> float:
        worker = Worker(Open("sim", None, False), 60, ["pytest_amdgpu.suites.ops.tasks"], variables)
        times = []
        for _ in range(4):
            start = time.perf_counter()
            worker.start()
            times.append(time.perf_counter() - start)
            time.sleep(1.5 * times[0] if variables else 0)  # the spare gets ready while cells run
            worker.discard()
        worker.close()
        return statistics.median(times[1:]) / times[0]

    forked, spare = restart_share({}), restart_share({NO_FORK_VARIABLE: "1"})
    return holds("a restart by fork, to a cold start", forked, most=0.2) & holds("from a spare", spare, most=0.2)


def directml() -> bool:
    def seconds(*options: str, python: str = sys.executable) -> float:
        """As pytest counts them, without importing torch."""
        # The null adapter's garbage integers become the degrees of polynomials, which then never end.
        cells = f"--amd-ops={','.join(list(catalogue())[::EVERY])}", "--amd-dtypes=float32,float16,float64"
        done = quick(*options, *cells, python=python)
        return float(re.findall(r" in ([\d.]+)s", done.output)[-1])

    real = seconds("--amd-backend=directml", "--amd-any-vendor", python=os.environ["DIRECTML_PYTHON"])
    return holds("quick on DirectML, to sim", real / seconds("--amd-backend=sim"), most=1.5)


def start_up() -> bool:
    idle, absent = medians(PYTEST, [*PYTEST, "-p", "no:pytest_amdgpu.plugin"], rounds=21)
    opinfo = ["-c", "import torch, torch.testing._internal.common_methods_invocations"]
    one_op, imports = medians([*OPS, "--amd-backend=cpu", "--amd-ops=add"], opinfo, rounds=3)
    met = holds("an empty run, to one without the plugin", idle / absent, most=1.05)
    return holds("one op, to importing torch and OpInfo", one_op / imports, most=1.5) & met


def two_cores() -> bool:
    one, two = quick("--amd-backend=sim"), quick("--amd-backend=sim", "-n2")
    return holds("the speed-up from -n2", one.seconds / two.seconds, least=1.6)


def memory() -> bool:
    sizes = [size for size in quick("--amd-backend=sim").worker_bytes if size]
    third = len(sizes) // 3
    middle, last = statistics.median(sizes[third:-third]), statistics.median(sizes[-third:])
    met = holds("the worker's memory in the last third of a run, to the middle third", last / middle, most=1.1)
    peaks = {times: max(run(["-m", "benchmarks.many_cells", str(times)], watch=True).own_bytes) for times in (0, 1, 10)}
    print("the pytest process:", ", ".join(f"{size >> 20} MiB at {times}x" for times, size in peaks.items()))
    growth = (peaks[10] - peaks[0]) / (peaks[1] - peaks[0])
    return holds("its growth with ten times the cells", growth, most=11) and met


FIGURES: list[Callable[[], bool]] = [released, samples, all_dtypes, crash, start_up, two_cores, memory, directml]


def main() -> int:
    figures = {figure.__name__: figure for figure in FIGURES}
    parser = argparse.ArgumentParser(description=__doc__)
    text = f"of {', '.join(figures)}; directml needs DIRECTML_PYTHON, an interpreter with the plugin"
    parser.add_argument("figures", nargs="*", default=list(figures)[:-1], help=text)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    # On torch's default threads, the peer takes twice as long beside any other process.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    return int(not all([figures[name]() for name in parser.parse_args().figures]))  # noqa: C419 (each has to run)


if __name__ == "__main__":
    sys.exit(main())
