"""Whole commands' speed and memory against their targets, each as a ratio to something measured in the same run."""

import compileall
import math
import os
import re
import shutil
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.interfaces import SIM, figures_of, run_program, run_suite, time_method
from benchmarks.measuring import ROOT, RUN, Bench, Usage
from pytest_amdgpu.process.child import NO_FORK_VARIABLE
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.process.worker import Worker
from pytest_amdgpu.results.catalogue import catalogue

_RELEASE = "85d2b49"
_EVERYDAY = (
    "add,mul,exp,cat,sum,mean,mm,softmax,sort,gather,cumsum,linalg.solve,"
    "nn.functional.conv2d,nn.functional.layer_norm,nn.functional.gelu"
)
_MODELS, _STEPS = ("resnet18", "gpt"), 20
_STACKS = (1, 10, 100)
"""Layers of 2^20 weights. The first shows what a check takes whatever the model's size."""
_OPS, _CPU, _QUICK = "--amd-suite=ops", "--amd-backend=cpu", "--amd-depth=quick"
# PyTorch's harness is much slower under `python -m pytest` than under this script.
_PYTEST = (Path(sysconfig.get_path("scripts"), "pytest"), "-q", "-p", "no:cacheprovider")


def _sampled_ops(bench: Bench) -> str:
    return f"--amd-ops={','.join(list(catalogue())[:: bench.every])}"


def peer(bench: Bench) -> None:
    """Both sides compare OpInfo's float32 samples on the CPU, the peer without any plugin. Each op is a row."""
    cases = []
    names = ",".join(name for name, row in catalogue().items() if row.source == "opinfo" and bench.wants(name))
    if not names:
        return

    def ours() -> Usage:
        options = "--amd-dtypes=float32", "--amd-cases=opinfo", "--amd-depth=full", f"--amd-ops={names}"
        usage, count = run_suite(bench, _OPS, _CPU, *options, statuses=(0, 1))
        cases.append(count)
        return usage

    def theirs() -> Usage:
        shutil.copy(ROOT / "benchmarks/peer.py", bench.folder)
        options = "--noconftest", "--tb=no", "--assert=plain", "-c", os.devnull, "--rootdir=.", "peer.py"
        # Some samples, such as those of random ops, fail its plain comparison.
        return bench.run(*_PYTEST, *options, statuses=(0, 1), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PEER_OPS=names)

    bare = partial(bench.run, sys.executable, "peer.py", PEER_OPS=names)
    our_run, their_run, bare_run = bench.fastest(ours, theirs, bare)
    samples, looped = (int(re.findall(r"samples: (\d+)", run.output)[-1]) for run in (their_run, bare_run))
    what = f"cases a second ({cases[0]:,} cases), to the peer's ({samples:,})"
    bench.ratio(what, their_run, our_run, scale=cases[0] / samples, least=3)
    bench.ratio(f"the same for a bare loop ({looped:,})", their_run, bare_run, scale=looped / samples)


def everyday(bench: Bench) -> None:
    """The ops that people use most, against the release as this repository's history has it."""
    release, cases = bench.folder / _RELEASE, {}
    bench.run("git", "-C", ROOT, "archive", "-o", bench.folder / "release.tar", _RELEASE, "pytest_amdgpu")
    shutil.unpack_archive(bench.folder / "release.tar", release)

    compileall.compile_dir(release, quiet=1)

    def measure(tree: Path) -> Usage:
        options = f"--amd-ops={_EVERYDAY}", "--amd-dtypes=float32,float16"
        usage, cases[tree] = run_suite(bench, _OPS, SIM, *options, paths=[tree])
        return usage

    now, before = bench.fastest(partial(measure, ROOT), partial(measure, release))
    bench.ratio(f"the time of 15 everyday ops, to {_RELEASE}'s", now, before, most=0.5)
    detail = f"{cases[ROOT]:,} against {cases[release]:,}"
    bench.figure(f"their cases, to {_RELEASE}'s", cases[ROOT] / cases[release], detail, least=1)


def check(bench: Bench) -> None:
    """`check` against the plain program on the same device, as whole commands and for a step with no new call."""
    for model in filter(bench.wants, _MODELS):
        commands = ("check", SIM), ()
        checked, plain = bench.fastest(*(partial(run_program, bench, words, model, _STEPS) for words in commands))
        bench.ratio(f"check on {model}, to the plain program", checked, plain, most=1.5)
        bench.figure("a late step's CPU time", figures_of(checked)["step"] / figures_of(plain)["step"], most=1.3)


def matches_cpu(bench: Bench) -> None:
    """`assert_matches_cpu(backward=True)` against one plain forward and backward pass."""
    for model in filter(bench.wants, _MODELS):
        checked, plain = time_method(bench, "assert_matches_cpu", model)
        bench.ratio(f"assert_matches_cpu on {model}, to a plain pass each way", checked, plain, most=8)


def weights(bench: Bench) -> None:
    """The peak memory that a check adds for each weight. The plain run's stands for what a real GPU would hold."""

    def method(side: str, model: str) -> Usage:
        usage = bench.run(sys.executable, "-m", "benchmarks.amd_calls", "assert_matches_cpu", model, side)
        wall, cpu = figures_of(usage)[side]
        return replace(usage, wall=wall, cpu=cpu)

    def program(side: str, model: str) -> Usage:
        return run_program(bench, ("check", SIM) if side == "checked" else (), model, 3)

    def best(run: Callable[[str, str], Usage], side: str, model: str) -> Usage:
        """A helper that torch forks may be counted with its parent's peak, so the least is the truest."""
        runs = [run(side, model) for _ in range(bench.rounds)]
        return replace(min(runs, key=bench.seconds), high_water=min(usage.high_water for usage in runs))

    for name, run in {"assert_matches_cpu": method, "check": program}.items():
        if not bench.wants(name):
            continue
        checked, plain = ({n: best(run, side, f"stack-{n}") for n in _STACKS} for side in ("checked", "plain"))
        least, small, large = _STACKS
        for layers in (small, large):
            ours, theirs = (
                (runs[layers].high_water - runs[least].high_water) / ((layers - least) * 2**20)
                for runs in (checked, plain)
            )
            what = f"{name} on {layers << 20:,} weights, bytes added for each"
            detail = f"{ours:.1f} in all, against {theirs:.1f}: {checked[layers]} against {plain[layers]}"
            bench.figure(what, ours - theirs, detail, least=-math.inf, most=8)
        bench.ratio(f"{name} on ten times the weights, time", checked[large], checked[small], most=10)


def workarounds(bench: Bench) -> None:
    """What `exec` costs on `sim` with DirectML's built-in rules."""
    from pytest_amdgpu.workarounds import directml
    from pytest_amdgpu.workarounds.rules import Workarounds, write_workarounds

    write_workarounds(bench.folder / "amd-workarounds.json", Workarounds(backend="sim", rules=directml.RULES))
    sides = (partial(run_program, bench, words, "resnet18", 6, "--time-an-op") for words in (("exec",), ()))
    ours, plain = map(figures_of, bench.fastest(*sides))
    bench.figure("an op with no rule under exec, to the plain op", ours["op"] / plain["op"], most=1.05)
    bench.figure("a ResNet18 step under exec, to the plain step", ours["step"] / plain["step"], most=1.1)


def _restart_share(variables: dict[str, str]) -> float:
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


def start_up(bench: Bench) -> None:
    """What it costs to have the plugin installed, to check one op, and to replace a worker that has crashed."""
    if bench.wants("idle"):
        empty = partial(bench.run, *_PYTEST, statuses=(5,))
        idle, absent = bench.fastest(empty, partial(empty, "-p", "no:pytest_amdgpu.plugin"), least_rounds=7)
        bench.ratio("an empty pytest run, to one without the plugin", idle, absent, most=1.05)
    if bench.wants("one-op"):
        imports = partial(bench.run, sys.executable, "-c", "import torch.testing._internal.common_methods_invocations")
        one_op, imported = bench.fastest(partial(bench.run, *RUN, _OPS, _CPU, "--amd-ops=add"), imports)
        bench.ratio("checking one op, to importing torch and OpInfo", one_op, imported, most=1.5)
    if bench.wants("restart"):
        bench.figure("a restart by fork, to a cold start", _restart_share({}), most=0.2)
        bench.figure("a restart from a spare, to a cold start", _restart_share({NO_FORK_VARIABLE: "1"}), most=0.2)


def growth(bench: Bench) -> None:
    """Memory must not grow with the length of a run, nor faster than its cells."""
    if bench.wants("check"):
        grown = figures_of(run_program(bench, ("check", SIM), "small", 2000))["growth"]
        bench.figure("memory after 2,000 steps under check, to that after 200", grown, most=1.02)
    if bench.wants("run"):
        sizes = run_suite(bench, _OPS, SIM, _QUICK, _sampled_ops(bench))[0].sizes
        third = len(sizes) // 3
        grown = statistics.median(sizes[-third:]) / statistics.median(sizes[third:-third])
        bench.figure("memory in the last third of a run, to the middle third", grown, most=1.1)
    if bench.wants("cells"):
        code = "from benchmarks.profiles import run_many_cells; raise SystemExit(run_many_cells({}))"
        none, once, tenfold = (bench.run(sys.executable, "-c", code.format(times)).peak for times in (0, 1, 10))
        bench.figure("the growth of memory with ten times the cells", (tenfold - none) / (once - none), most=11)


def workers(bench: Bench) -> None:
    """The speed-up from a second worker, which needs two idle cores."""
    run = partial(bench.run, *RUN, _OPS, SIM, _QUICK, _sampled_ops(bench))
    one, two = bench.fastest(run, partial(run, "-n2"))
    bench.figure("the speed-up from -n2", one.wall / two.wall, f"{one} against {two}", least=1.6)


def depths(bench: Bench) -> None:
    """Standard depth against all of OpInfo's own samples."""
    names = ",".join(name for name, row in list(catalogue().items())[:: bench.every] if row.source == "opinfo")
    run = partial(bench.run, *RUN, _OPS, _CPU)
    standard, samples = bench.fastest(
        partial(run, _sampled_ops(bench)), partial(run, f"--amd-ops={names}", "--amd-cases=opinfo", "--amd-depth=full")
    )
    bench.ratio("standard depth, to all of OpInfo's samples", standard, samples, most=4)


def directml(bench: Bench) -> None:
    """Quick depth on the real plugin against `sim`, as pytest counts the time, without importing torch."""
    if not (python := os.environ.get("DIRECTML_PYTHON")):
        return bench.fail("Set DIRECTML_PYTHON to an interpreter that has torch-directml.")
    # The null adapter's garbage integers become the degrees of polynomials, which then never end.
    options = *RUN[1:], _OPS, _QUICK, _sampled_ops(bench), "--amd-dtypes=float32,float16,float64"
    runs = bench.fastest(
        partial(bench.run, python, *options, "--amd-backend=directml", "--amd-any-vendor", statuses=(0, 1)),
        partial(bench.run, sys.executable, *options, SIM),
    )
    real, simulated = (float(re.findall(r" in ([\d.]+)s", run.output)[-1]) for run in runs)
    bench.figure("quick depth on DirectML, to sim", real / simulated, most=1.5)
