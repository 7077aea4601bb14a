"""Where the suites' time and memory go, measured inside this process on the simulated device."""

import dataclasses
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest import mock

import msgspec

from benchmarks import in_process
from benchmarks.interfaces import SIM, run_suite
from benchmarks.measuring import CONFORMING_RIG, Bench
from pytest_amdgpu import cli
from pytest_amdgpu.backends.sim import kernels
from pytest_amdgpu.backends.sim.memory import Allocation
from pytest_amdgpu.checks.one_call import check_call
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import Cell, CellKey
from pytest_amdgpu.results.outcomes import deciding_case
from pytest_amdgpu.suites import test_ops
from pytest_amdgpu.suites.ops import suite as ops_suite
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.entries import entries
from pytest_amdgpu.suites.ops.verdict import Trial
from pytest_amdgpu.suites.protocol import Choices, Recipe, recipes_of
from pytest_amdgpu.suites.search.building import Target
from pytest_amdgpu.suites.search.sources import GENERATORS, Source
from pytest_amdgpu.suites.test_throughput import TimeWorkload
from pytest_amdgpu.suites.workloads.recipes import WorkloadChoice
from pytest_amdgpu.suites.workloads.runner import Runner
from pytest_amdgpu.suites.workloads.workload import workload

_FOR_TODAYS_MODELS = ("attention", "training", "grids")
_TURNS, _STEPS, _CALLS_OF_AN_OP = 7, 400, 10


def shares(bench: Bench) -> None:
    """How much of the time on the conforming device is in kernels and copies, which limits the suite's speed."""
    nanoseconds: Counter[str] = Counter()
    peaks = []

    def timed(what: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            start = time.process_time_ns()
            try:
                return function(*args)
            finally:
                nanoseconds[what] += time.process_time_ns() - start

        return wrapper

    def run_cells() -> None:
        for name, listing in list(catalogue().items())[:: bench.every]:
            for backward, dtypes in ((False, listing.forward), (True, listing.backward)):
                for dtype in dtypes:
                    Allocation.peak_bytes = before = Allocation.live_bytes
                    list(in_process.outcomes(OpCell(name, dtype, backward)))
                    peaks.append((Allocation.peak_bytes - before, f"{name}/{dtype}"))

    hooks = list(kernels.hooks)
    sys.path.append(str(CONFORMING_RIG))
    import_module(CONFORMING_RIG.name)
    kernels.hooks.insert(0, timed("the device's kernels and copies", lambda _, args, kwargs, run: run(args, kwargs)))
    with mock.patch.object(Trial, "prepare", timed("the CPU's run of each case", Trial.prepare)):
        timed("all", run_cells)()
    kernels.hooks[:] = hooks
    total = nanoseconds.pop("all")
    for what, spent in nanoseconds.items():
        bench.figure(f"the share of {what}", spent / total)
    peak, cell = max(peaks)
    bench.figure("the largest case, in MiB", peak / 2**20, cell, most=256)


def _ops_seconds(every: int) -> Counter[bool]:
    """By whether a case is one for today's models. Attention costs more than its share, so all of it is run."""
    whole = {name for name, row in catalogue().items() if row.category == "attention"}
    whole |= {name for name, entry in entries().items() if entry.has_narrow_contract}
    weights = dict.fromkeys([name for name in catalogue() if name not in whole][::every], every) | dict.fromkeys(
        whole, 1
    )
    microseconds: Counter[bool] = Counter()
    for key in (key for key in recipes_of("ops", Choices()) if key.name in weights and key.name in entries()):
        start = time.process_time()
        for outcome in in_process.outcomes(OpCell(key.name, key.dtype, key.phase == "backward")):
            is_added = outcome.family in _FOR_TODAYS_MODELS or entries()[key.name].has_narrow_contract
            start, before = time.process_time(), start
            microseconds[is_added] += round((start - before) * 1e6 * weights[key.name])
    return Counter({kind: total // 10**6 for kind, total in microseconds.items()})


def suite_times(bench: Bench) -> None:
    """The CPU time that the cases for today's models add to the ops suite, and that two other suites take."""
    seconds = _ops_seconds(bench.every)
    what = f"the ops suite, to that without the families {', '.join(_FOR_TODAYS_MODELS)}"
    bench.figure(what, seconds.total() / seconds[False], f"about {seconds.total():,} CPU s in all", most=1.25)
    for suite in filter(bench.wants, ("kernels", "compile")):
        usage, _ = run_suite(bench, SIM, f"--amd-suite={suite}")
        bench.figure(f"the {suite} suite, to the ops suite", usage.cpu / seconds.total(), str(usage), most=1 / 3)


def throughput(bench: Bench) -> None:
    """The throughput suite's figure against a bare synchronised loop's. The two take turns."""
    backend = in_process.CONTEXT.backend
    task = workload("mnist", small=False)
    runner = Runner(task, backend.device)
    batch = runner.place(task.batch())
    device = Device.detect(Open("sim", None, False), 60, [])

    def bare() -> float:
        start = time.perf_counter()
        for _ in range(_STEPS):
            runner.train(batch)
        backend.synchronize()
        return task.batch_size * _STEPS / (time.perf_counter() - start)

    def ours() -> float:
        result = device.supervisor.run(TimeWorkload(WorkloadChoice("mnist", small=False), "float32", training=True))
        outcome = deciding_case(result.outcomes)
        assert outcome
        return float(outcome.metrics["samples_per_second"])

    try:
        bare()
        ratio = statistics.median(ours() / statistics.median(bare() for _ in range(3)) for _ in range(_TURNS))
    finally:
        device.close()
    bench.figure("the reported samples a second, to a bare loop's", ratio, least=0.95, most=1.05)


def _making_share(most_elements: int) -> float:
    making = judging = 0.0
    for name in GENERATORS:
        source, chance = Source(name, Target("float32")), random.Random(name)
        for _ in range(_CALLS_OF_AN_OP if "float32" in catalogue()[name].forward else 0):
            began = time.process_time()
            case, _ = source.draw(chance, most_elements)
            made = time.process_time()
            if case.cost <= 2 * most_elements:
                check_call(case.built, in_process.CONTEXT.backend)
            making, judging = making + made - began, judging + time.process_time() - made
    return making / judging


def search(bench: Bench) -> None:
    """How long the search takes to make a call, as a share of the time that running and judging it takes."""
    _making_share(2**8)  # The first calls import parts of torch.
    for depth, most_elements in {"quick": 2**16, "standard": 2**25}.items():
        if bench.wants(depth):
            bench.figure(f"making a call at {depth} depth, to checking it", _making_share(most_elements), most=0.1)


def run_many_cells(times: int) -> int:
    """Runs the ops suite with its cells multiplied, for `speed.growth`. One real result stands for them all."""
    real_recipes = test_ops.recipes
    sample: list[Cell] = []

    def recipes(choices: Choices) -> list[Recipe]:
        real = list(real_recipes(choices))
        return [
            dataclasses.replace(recipe, name=f"{recipe.name}.{n}") for n in range(times) for recipe in real
        ] or real[:1]

    def measure(key: CellKey, *context: Any) -> Cell:
        sample[:] = sample or [ops_suite.measure(CellKey("ops", "add", "float32", "forward"), *context)]
        return msgspec.structs.replace(sample[0], id=key.id, **msgspec.structs.asdict(key))

    with mock.patch.object(test_ops, "recipes", recipes), mock.patch.object(test_ops, "measure", measure):
        return cli.main(["run", "--amd-backend=cpu", "--amd-suite=ops", "--amd-depth=quick", "-n0", "-q"])
