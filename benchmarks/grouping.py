"""Plants 30 random faults in the simulated device at once, and scores how `findings` groups the failing cells."""

import argparse
import itertools
import random
import sys
import warnings
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

import msgspec

from benchmarks import in_process, mutations
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import FAILING, Cell, CellKey, Environment, Matrix
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.findings.kernels import kernels_of
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.depth import FAMILIES
from pytest_amdgpu.suites.protocol import Choices, recipes_of

TARGET, FAULTS = 0.9, 30
_SIM = Environment(backend="sim", device_name="Simulated", torch="")
# The same message from several kernels, and faults in kernels that many ops share, are the hard part.
_ANYWHERE = [
    mutations.Kind(fault, lambda use: use.gives_floats and use.category != "random", backward=backward)
    for fault in ("scale=1.1@{}", "raise@{}", "spoil@{} if transposed")
    for backward in (False, True)
]
KINDS = [*(kind for kind in mutations.KINDS.values() if kind.dtype == "float32"), *_ANYWHERE, *_ANYWHERE]


class Trial(msgspec.Struct):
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
    while len(by_kernel) < FAULTS:
        kind = generator.choice(KINDS)
        if use := next(mutations.draw(kind, generator), None):
            by_kernel.setdefault(use.kernel, kind.fault.format(use.kernel, argument=mutations.optional_argument(use)))
    return by_kernel


def run_trial(seed: int) -> Trial:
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--keep", type=Path, help="a folder for the trials, so that they can be scored again")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    lowest = 1.0
    for seed in options.seeds:
        kept = options.keep and options.keep / f"{seed}.json"
        trial = msgspec.json.decode(kept.read_bytes(), type=Trial) if kept and kept.exists() else run_trial(seed)
        if kept:
            kept.write_bytes(msgspec.json.encode(trial))
        failing = {cell.id for cell in trial.matrix.cells if cell.status in FAILING}
        found = [finding.cells for finding in findings(trial.matrix)]
        precision, recall = pair_scores(found, trial.cells_by_fault.values(), failing)
        showing = sum(map(bool, trial.cells_by_fault.values()))
        print(
            f"seed {seed}: {showing} faults fail {len(failing)} cells; {len(found)} findings, "
            f"precision {precision:.3f}, recall {recall:.3f}",
            flush=True,
        )
        lowest = min(lowest, precision, recall)
    return int(lowest < TARGET)


if __name__ == "__main__":
    sys.exit(main())
