"""How many planted bugs the suites find, how well `findings` groups them, and false alarms on a healthy device."""

import itertools
import random
from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

import msgspec

from benchmarks import in_process
from benchmarks.dealing import play
from benchmarks.measuring import CONFORMING_RIG, ROOT, TOOL, Bench
from benchmarks.mutations import compiled, kernels, ops, sizes
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import FAILING, Cell, CellKey, Environment, Matrix
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.findings.kernels import is_own, kernels_of, models_using
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.results.storage import read_matrix
from pytest_amdgpu.results.usefulness import rank
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.depth import FAMILIES
from pytest_amdgpu.suites.protocol import Choices, recipes_of

_GROUPS = {"ops": ops.trials, "sizes": sizes.trials, "kernels": kernels.trials, "compile": compiled.trials}
_PER_KIND, _PER_KIND_IN_A_BUDGET = 4, 3
_FAULTS, _WORKERS, _HEALTHY_RUNS = 30, 16, 20
_MOST_CELLS = 14
"""Of those that reach a faulty kernel. A real run would go on to the rest."""
_SIM = Environment(backend="sim", device_name="Simulated", torch="")
# The same message from several kernels, and faults in kernels that many ops share, are the hard part.
_ANYWHERE = [
    ops.Kind(fault, lambda use: use.gives_floats and use.category != "random", backward=backward)
    for fault in ("scale=1.1@{}", "raise@{}", "spoil@{} if transposed")
    for backward in (False, True)
]
_KINDS = [*(kind for kind in ops.KINDS.values() if kind.dtype == "float32"), *_ANYWHERE, *_ANYWHERE]


class Trial(msgspec.Struct):
    """A matrix measured with many planted bugs, and the cells that each of them fails."""

    matrix: Matrix
    cells_by_fault: dict[str, list[str]]


def pair_scores(found: Iterable[Collection[str]], true: Iterable[Collection[str]], among: set[str]) -> list[float]:
    """Precision and recall, over the pairs of cells that share a group."""
    ours, theirs = (
        {pair for group in groups for pair in itertools.combinations(sorted(among.intersection(group)), 2)}
        for groups in (found, true)
    )
    return [len(ours & theirs) / max(len(pairs), 1) for pairs in (ours, theirs)]


@cache
def _traces() -> dict[CellKey, list[Outcome]]:
    keys = [key for key in recipes_of("ops", Choices()) if key.dtype == "float32"]
    return {key: in_process.reached(_request(key, ("opinfo", "models"), "quick")) for key in keys}


def _request(key: CellKey, families: tuple[str, ...] = FAMILIES, depth: str = "standard") -> OpCell:
    return OpCell(key.name, key.dtype, key.phase == "backward", families, depth)


def _measure(key: CellKey, faults: Iterable[str]) -> Cell:
    open_device(";".join(faults))
    try:
        return to_cell(
            key, [*in_process.outcomes(_request(key)), *_traces()[key]], category=catalogue()[key.name].category
        )
    finally:
        open_device("")


def _draw(generator: random.Random) -> dict[str, str]:
    by_kernel: dict[str, str] = {}
    while len(by_kernel) < _FAULTS:
        kind = generator.choice(_KINDS)
        if use := next(ops.draw(kind, generator), None):
            by_kernel.setdefault(use.kernel, kind.fault.format(use.kernel, argument=ops.optional_argument(use)))
    return by_kernel


def _run_trial(seed: int) -> Trial:
    """Only the cells that reach a broken kernel are run. Where one reaches several, each is also tried alone."""
    traces, planted = _traces(), _draw(random.Random(seed))
    trial = Trial(
        Matrix(complete=True, evidence="simulated", environment=_SIM, cells=[]), {f: [] for f in planted.values()}
    )
    for key, own in traces.items():
        forward = traces.get(CellKey(key.suite, key.name, key.dtype, "forward"), [])
        reached = kernels_of(op for trace in own + forward for op in trace.aten_ops)
        faults = [fault for kernel, fault in planted.items() if kernel in reached]
        cell = _measure(key, faults) if faults else to_cell(key, [Outcome(status="pass"), *own])
        trial.matrix.cells.append(cell)
        for fault in faults if cell.status in FAILING else ():
            open_device(fault)
            if len(faults) == 1 or in_process.first_failure(_request(key)):
                trial.cells_by_fault[fault].append(cell.id)
            open_device("")
    return trial


def _recorded_seconds(junit: Path) -> dict[str, float]:
    """By pytest's id, in the order of the dealing."""
    tests = ElementTree.parse(junit).iter("testcase")
    seconds = {test.attrib["name"].partition("[")[2][:-1]: float(test.attrib["time"]) for test in tests}
    in_order = sorted(seconds, key=lambda cell_id: rank(CellKey.parse(cell_id)))
    return {f"suites/test_ops.py::test_op[{cell_id}]": seconds[cell_id] for cell_id in in_order}


def _is_found(fault: str, kind: ops.Kind, kernel: str, measured: Sequence[Cell]) -> bool:
    cells = [cell for cell in measured if kernel in kernels_of(cell.aten_ops) or is_own(kernel, cell.name)]
    cells.sort(
        key=lambda c: (c.dtype != kind.dtype, (c.phase == "backward") != kind.backward, not is_own(kernel, c.name))
    )
    open_device(fault)
    try:
        return any(
            in_process.first_failure(OpCell(c.name, c.dtype, c.phase == "backward")) for c in cells[:_MOST_CELLS]
        )
    finally:
        open_device("")


def _found_within(bench: Bench, measured: Sequence[Cell], reaching: Sequence[Cell]) -> None:
    """Faults go into the kernels of the curated models, whichever ops reach them."""
    names = sorted({cell.name for cell in reaching if any(map(models_using, kernels_of(cell.aten_ops)))})
    verdicts, generator = [], random.Random(bench.seed)
    for name, kind in ops.KINDS.items():
        uses = (use for use in ops.draw(kind, generator, names) if models_using(use.kernel))
        for _, use in zip(range(_PER_KIND_IN_A_BUDGET), uses, strict=False):
            fault = kind.fault.format(use.kernel, argument=ops.optional_argument(use))
            verdicts.append(_is_found(fault, kind, use.kernel, measured))
            if not verdicts[-1]:
                print(f"missed ({name}): {fault}", flush=True)
    what = f"the share of {len(verdicts)} faults that the first {len(measured):,} cells find"
    bench.figure(what, sum(verdicts) / len(verdicts), least=0.8)


def mutations(bench: Bench) -> None:
    """Plants bugs of every kind in randomly drawn kernels, and counts those that are found."""
    kinds, found = [], 0
    for group in filter(bench.wants, _GROUPS):
        for kind, fault, was_found in _GROUPS[group](random.Random(bench.seed), _PER_KIND):
            kinds.append(kind)
            found += was_found
            if not was_found:
                print(f"missed ({kind}): {fault}", flush=True)
    if kinds:
        bench.figure("the share of planted bugs found", found / len(kinds), f"{found} of {len(kinds)}", least=0.95)
        bench.figure(f"bugs for each of {len(set(kinds))} kinds", len(kinds) / len(set(kinds)), least=2)


def grouping(bench: Bench) -> None:
    """Plants 30 bugs at once, and scores how `findings` groups the failing cells."""
    trial = _run_trial(bench.seed)
    failing = {cell.id for cell in trial.matrix.cells if cell.status in FAILING}
    found = [finding.cells for finding in findings(trial.matrix)]
    precision, recall = pair_scores(found, trial.cells_by_fault.values(), failing)
    bench.figure("precision", precision, f"{len(failing)} failing cells in {len(found)} findings", least=0.9)
    bench.figure("recall", recall, least=0.9)


def budget(bench: Bench) -> None:
    """From one default run of the ops suite on the conforming device: its idle tail, and what a tenth of it finds."""
    command = *TOOL, "run", f"--amd-backend={CONFORMING_RIG.name}:sim", "--amd-suite=ops", "-qq"
    run = partial(bench.run, *command, paths=[ROOT, CONFORMING_RIG], statuses=(0, 1))
    run("--amd-report=whole", "--junitxml=junit.xml")
    seconds = _recorded_seconds(bench.folder / "junit.xml")
    total = sum(seconds.values())
    end = max(end for _, end, _ in play(list(seconds), list(seconds.values()), _WORKERS))
    detail = f"{len(seconds):,} cells in {total:.0f} s; the slowest took {max(seconds.values()):.0f} s"
    bench.figure(f"the run with {_WORKERS} workers, to its share of the work", end / total * _WORKERS, detail, most=1.2)
    run("--amd-report=tenth", "-n0", f"--amd-budget={total / 10:.0f}s")
    measured = [cell for cell in read_matrix(bench.folder / "tenth").cells if cell.status != "not_run"]
    _found_within(bench, measured, read_matrix(bench.folder / "whole").cells)


def healthy_memory(bench: Bench) -> None:
    """Runs the memory suite again and again on a healthy device, each time in a fresh process."""
    recipes = recipes_of("memory", Choices(depth="quick"))
    device = Device.detect(Open("sim", None, True), 60, ["torch._dynamo"])
    measured = []
    try:
        for _ in range(_HEALTHY_RUNS):
            device.supervisor.worker.discard()
            measured += [recipe.measure(key, device) for key, recipe in recipes.items()]
    finally:
        device.close()
    alarms = [cell for cell in measured if cell.status != "pass"]
    for cell in alarms:
        print(cell.id, cell.status, cell.detail)
    bench.figure(f"alarms in {len(measured)} cells of {_HEALTHY_RUNS} runs", len(alarms), most=0)
