"""From one default run of the ops suite on the conforming device: its idle tail, and what a tenth of its time finds."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import in_process, mutations
from benchmarks.dealing import play
from benchmarks.speed import ROOT, holds
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.results.document import Cell, CellKey
from pytest_amdgpu.results.findings.kernels import is_own, kernels_of, models_using
from pytest_amdgpu.results.storage import read_matrix
from pytest_amdgpu.results.usefulness import rank
from pytest_amdgpu.suites.ops.cell import OpCell

WORKERS = 16
_MOST_CELLS = 14
"""Of those that reach a faulty kernel. A real run would go on to the rest."""


def measure(folder: Path, *options: str) -> None:
    command = [
        sys.executable,
        "-m",
        "pytest_amdgpu",
        "run",
        "--amd-backend=conforming_gpu:sim",
        "--amd-suite=ops",
        "-qq",
    ]
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests/rigs/conforming_gpu")))
    subprocess.run([*command, f"--amd-report={folder}", *options], env={**os.environ, "PYTHONPATH": paths}, check=False)


def recorded_seconds(junit: Path) -> dict[str, float]:
    """By pytest's id, in the order of the dealing."""
    tests = ElementTree.parse(junit).iter("testcase")
    seconds = {test.attrib["name"].partition("[")[2][:-1]: float(test.attrib["time"]) for test in tests}
    in_order = sorted(seconds, key=lambda cell_id: rank(CellKey.parse(cell_id)))
    return {f"suites/test_ops.py::test_op[{cell_id}]": seconds[cell_id] for cell_id in in_order}


def tail(seconds: dict[str, float]) -> bool:
    print(f"{len(seconds):,} cells in {sum(seconds.values()):.0f} s; the slowest took {max(seconds.values()):.0f} s")
    end = max(end for _, end, _ in play(list(seconds), list(seconds.values()), WORKERS))
    return holds(
        f"the run with {WORKERS} workers, to its share of the work", end / sum(seconds.values()) * WORKERS, most=1.2
    )


def is_found(fault: str, kind: mutations.Kind, kernel: str, measured: Sequence[Cell]) -> bool:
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


def detection(measured: Sequence[Cell], reaching: Sequence[Cell], generator: random.Random, per_kind: int) -> bool:
    """Faults go into the kernels of the curated models, whichever ops reach them."""
    names = sorted({cell.name for cell in reaching if any(map(models_using, kernels_of(cell.aten_ops)))})
    verdicts = []
    for name, kind in mutations.KINDS.items():
        uses = (use for use in mutations.draw(kind, generator, names) if models_using(use.kernel))
        for _, use in zip(range(per_kind), uses, strict=False):
            fault = kind.fault.format(use.kernel, argument=mutations.optional_argument(use))
            verdicts.append(is_found(fault, kind, use.kernel, measured))
            if not verdicts[-1]:
                print(f"missed ({name}): {fault}", flush=True)
    what = f"the share of {len(verdicts)} faults that the first {len(measured):,} cells find"
    return holds(what, sum(verdicts) / len(verdicts), least=0.8)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the runs, and uses those that are there")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--per-kind", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    folder = options.folder or Path(tempfile.mkdtemp(prefix="amdgpu-default-run-"))
    whole, tenth, junit = folder / "whole", folder / "tenth", folder / "junit.xml"
    if not junit.exists():
        measure(whole, f"--junitxml={junit}")
    seconds = recorded_seconds(junit)
    if not tenth.exists():
        measure(tenth, "-n0", f"--amd-budget={sum(seconds.values()) / 10:.0f}s")
    measured = [cell for cell in read_matrix(tenth).cells if cell.status != "not_run"]
    met = tail(seconds) & detection(measured, read_matrix(whole).cells, random.Random(options.seed), options.per_kind)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
