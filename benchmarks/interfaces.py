"""Times every interface that users call, on a small and a large input, each against a stated baseline."""

import json
import os
import re
import shutil
import site
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any

import pytest_amdgpu
from benchmarks.matrices import write_matrices
from benchmarks.measuring import ROOT, RUN, TOOL, Bench, CommandFailed, Usage
from pytest_amdgpu.results.storage import read_matrix

Row = tuple[str, str, Callable[[], Sequence[Usage]]]
"""A name, what the baseline is, and a function that measures the interface and the baseline."""

SIZES = ("small", "large")
DOCTOR = (sys.executable, "-S", "-m", "pytest_amdgpu", "doctor")
TORCH = ("torch*", "pytorch*")
BACKENDS = ("torchvulkan*", "torch_directml*", "pytorch_ocl*", "pyopencl*")
SIM = "--amd-backend=sim"
_STEPS = 20
_SUITES = {
    "ops": ("tanh", "tanh,bmm,amax,topk,index_add,tril,linalg.inv,nn.functional.avg_pool2d"),
    "fallback": ("mnist", "resnet18,vit,gpt,optim.Adam*"),
    "fp16": ("accumulate.sum", "accumulate.*,norm.*,mnist"),
    "memory": ("matmul", "mnist,cifar_cnn"),
    "throughput": ("matmul", "mnist,cifar_cnn"),
    "export": ("mnist.torchscript", "resnet18.*,gpt.torchscript"),
    "kernels": ("gelu.vit_b16.mlp", "*.vit_b16.*"),
    "calls": ("relu_", "addmm,native_layer_norm,batch_norm,embedding,cat,div"),
    "search": ("tanh", "bmm,cumsum,nn.functional.conv1d"),
    "compile": ("block.rotary", "block.*_norm,chain.0"),
    "multi_gpu": ("collective.broadcast", "collective.*,ddp"),
}
"""The cells of each suite's small and large input."""
_METHODS = {
    "assert_matches_cpu": "a forward and backward pass",
    "assert_fp16_safe": "a forward pass",
    "check_op": "one call of the op",
    **dict.fromkeys(("no_cpu_fallback", "assert_no_leak", "benchmark", "synchronize"), "as many plain steps"),
}
_READ_JSON = "import json, sys\nfor path in sys.argv[1:]: json.load(open(path, 'rb'))"


def environment_without(folder: Path, patterns: Sequence[str]) -> dict[str, str]:
    """Variables under which `python -S` sees this environment, less some packages. `folder` gets links to the rest."""
    folder.mkdir()
    entries = [Path(pytest_amdgpu.__file__).parent]
    entries += [entry for packages in site.getsitepackages() for entry in Path(packages).glob("*")]
    for entry in entries:
        if not (folder / entry.name).exists() and not any(fnmatch(entry.name, pattern) for pattern in patterns):
            (folder / entry.name).symlink_to(entry)
    return {**os.environ, "PYTHONPATH": str(folder)}


def figures_of(usage: Usage) -> dict[str, Any]:
    """The figures that `train` or `amd_calls` printed."""
    if not (found := re.search(r"^figures (.*)", usage.output, re.MULTILINE)):
        raise CommandFailed(f"The program did not reach its end:\n{usage.output[-2000:]}")
    return dict(json.loads(found[1]))


def run_program(bench: Bench, command: Sequence[str], model: str, *arguments: object, **options: Any) -> Usage:
    """Runs `train` under one of our commands, or with no command as a plain program on the simulated device."""
    shutil.copy(ROOT / "benchmarks/train.py", bench.folder)
    if not command:
        return bench.run(sys.executable, "train.py", "sim", model, *arguments)
    return bench.run(*TOOL, *command, "train.py", "cuda", model, *arguments, **options)


def run_suite(bench: Bench, *options: str, **settings: Any) -> tuple[Usage, int]:
    """Runs a suite afresh, and counts its cases."""
    shutil.rmtree(bench.folder / "amd-report", ignore_errors=True)
    usage = bench.run(*RUN, *options, **settings)
    matrix = read_matrix(bench.folder / "amd-report")
    if not matrix.complete or not any(cell.status == "pass" for cell in matrix.cells):
        raise CommandFailed(f"The run was cut short, or nothing passed:\n{usage.output[-2000:]}")
    return usage, sum(sum(cell.cases.values()) for cell in matrix.cells)


def time_method(bench: Bench, method: str, model: str) -> list[Usage]:
    """The time of an `amd` method and of the plain work. The memory is that of the process which does both."""
    runs = [bench.run(sys.executable, "-m", "benchmarks.amd_calls", method, model) for _ in range(bench.rounds)]
    checked, plain = [], []
    for usage, figures in zip(runs, map(figures_of, runs), strict=True):
        checked.append(replace(usage, wall=figures["checked"][0], cpu=figures["checked"][1]))
        plain.append(Usage(*(seconds * figures["repeats"] for seconds in figures["plain"])))
    return [min(side, key=bench.seconds) for side in (checked, plain)]


def _baseline(bench: Bench, run: Callable[[], Usage]) -> Callable[[], Usage]:
    """A baseline that rows share. With one round, it is measured once."""
    return cache(run) if bench.rounds == 1 else run


def _suites(bench: Bench) -> Iterator[Row]:
    def measure(suite: str, names: str) -> Usage:
        backend = "--amd-backend=several_cards" if suite == "multi_gpu" else SIM
        cells = f"--amd-suite={suite}", f"--amd-ops={names}", "--amd-dtypes=float32,float16"
        depth = f"--amd-depth={'standard' if suite == 'ops' else 'quick'}"
        return run_suite(bench, backend, *cells, depth, paths=[ROOT, ROOT / "tests/rigs/several_cards"])[0]

    imports = _baseline(bench, partial(bench.run, sys.executable, "-c", "import torch"))
    for suite, inputs in _SUITES.items():
        for size, names in zip(SIZES, inputs, strict=True):
            ours = partial(measure, suite, names)
            yield f"suite/{suite}/{size}", "importing torch", partial(bench.fastest, ours, imports)


def _programs(bench: Bench) -> Iterator[Row]:
    def fix(size: str) -> Usage:
        (bench.folder / "fixed.json").unlink(missing_ok=True)
        command = "fix", SIM, "--amd-workarounds=fixed.json"
        return run_program(bench, command, size, _STEPS, PYTEST_AMDGPU_SIM_FAULTS="scale=1.1@gelu")

    def predict(size: str) -> Usage:
        shutil.copy(ROOT / "benchmarks/train.py", bench.folder)
        return bench.run(*TOOL, "predict", f"train:{size}")

    commands = {
        "check": ("check", SIM),
        "exec": ("exec", SIM, "--amd-workarounds=builtin"),
        "record": ("record", "--amd-backend=cpu"),
        "sim-rocm": ("check", "--amd-backend=sim-rocm"),
        "sim-directml": ("check", "--amd-backend=sim-directml"),
    }
    for size, model in zip(SIZES, ("squeezenet1_1", "resnet34"), strict=True):
        plain = _baseline(bench, partial(run_program, bench, (), size, _STEPS))
        sides = {name: partial(run_program, bench, words, size, _STEPS) for name, words in commands.items()}
        for name, ours in {**sides, "fix": partial(fix, size)}.items():
            yield f"{name}/{size}", "the plain program", partial(bench.fastest, ours, plain)
        one_step = partial(run_program, bench, (), size, 1)
        yield f"predict/{size}", "a program of one step", partial(bench.fastest, partial(predict, size), one_step)
        step = f"import torch, torchvision as v; v.models.{model}()(torch.rand(2, 3, 224, 224)).sum().backward()"
        named = partial(bench.run, *TOOL, "model", model, SIM, "--amd-depth=quick", "--amd-dtypes=float32")
        passes = partial(bench.run, sys.executable, "-c", step)
        yield f"model/{size}", "a program of one pass each way", partial(bench.fastest, named, passes)


def _methods(bench: Bench) -> Iterator[Row]:
    for method, baseline in _METHODS.items():
        for size in SIZES:
            yield f"amd/{method}/{size}", baseline, partial(time_method, bench, method, size)


def _doctor(bench: Bench) -> Iterator[Row]:
    @cache
    def packages(hidden: tuple[str, ...]) -> Path:
        return Path(environment_without(bench.folder / f"packages-{len(hidden)}", hidden)["PYTHONPATH"])

    def measure(hidden: tuple[str, ...]) -> Usage:
        # It exits 1 where it finds no GPU.
        if not hidden:
            return bench.run(*TOOL, "doctor", statuses=(0, 1))
        return bench.run(*DOCTOR, paths=[packages(hidden)], statuses=(0, 1))

    imports = _baseline(bench, partial(bench.run, sys.executable, "-c", "import torch"))
    for name, hidden in {"small": TORCH, "torch-alone": BACKENDS, "large": ()}.items():
        yield f"doctor/{name}", "importing torch", partial(bench.fastest, partial(measure, hidden), imports)


def _readers(bench: Bench) -> Iterator[Row]:
    @cache
    def matrices(size: str) -> list[Path]:
        return write_matrices(bench.folder / size, 2, cells=200 if size == "small" else None)

    def measure(words: Sequence[str], count: int, size: str) -> list[Usage]:
        paths = matrices(size)[:count]
        statuses = (1,) if words[0] == "diff" else (0,)  # Some cells of the second matrix are worse.
        ours = partial(bench.run, *TOOL, *words, *paths, statuses=statuses)
        return bench.fastest(ours, partial(bench.run, sys.executable, "-c", _READ_JSON, *paths))

    for words, count in ((["findings"], 1), (["diff"], 2), (["report", "--out=site"], 2), (["lookup", "abs"], 2)):
        for size in SIZES:
            yield f"{words[0]}/{size}", "a program that parses the JSON", partial(measure, words, count, size)


def interfaces(bench: Bench) -> None:
    """Prints a row for each interface and input. A row that fails does not stop the others."""
    for group in (_suites, _programs, _methods, _doctor, _readers):
        for name, baseline, measure in group(bench):
            if bench.wants(name):
                try:
                    ours, theirs = measure()
                    bench.ratio(f"{name}, to {baseline}", ours, theirs)
                except CommandFailed as error:
                    bench.fail(f"{name}: {error}")
