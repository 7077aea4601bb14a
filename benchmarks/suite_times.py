"""The time on `sim` that the cases for today's models add to the ops suite, and that kernels and compile take."""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter

from benchmarks import in_process
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.entries import entries
from pytest_amdgpu.suites.protocol import Choices, recipes_of

MOST_GROWTH, MOST_SHARE = 0.25, 1 / 3
_FOR_TODAYS_MODELS = ("attention", "training", "grids")


def ops_seconds(every: int) -> Counter[bool]:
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


def suite_seconds(suite: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "-m",
            "pytest_amdgpu",
            "run",
            "-n0",
            "--amd-backend=sim",
            f"--amd-suite={suite}",
            f"--amd-report={folder}",
        ]
        start = time.monotonic()
        subprocess.run([sys.executable, *command], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=12, help="time one op in this many")
    parser.add_argument("--suites", nargs="*", default=["kernels", "compile"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    seconds = ops_seconds(options.every)
    growth = seconds[True] / seconds[False]
    print(f"the ops suite takes about {seconds.total():,} s, {growth:.0%} more than without those cases", flush=True)
    shares = {suite: suite_seconds(suite) / seconds.total() for suite in options.suites}
    for suite, share in shares.items():
        print(f"{suite} takes {share:.0%} of that")
    return int(growth > MOST_GROWTH or any(share > MOST_SHARE for share in shares.values()))


if __name__ == "__main__":
    sys.exit(main())
