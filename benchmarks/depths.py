"""The time of standard depth against all of OpInfo's own samples, and the most memory that a case takes."""

import argparse
import subprocess
import sys
import tempfile
import time

from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.suites.ops.cell import OpCell

MOST_RATIO = 4
MOST_BYTES = 256 << 20


def _seconds(*options: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [sys.executable, "-m", "pytest_amdgpu", "run", "--amd-suite=ops", "-n0", "-q", *options]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        print(*options[-2:], "->", done.stdout.splitlines()[-1], flush=True)
        done.check_returncode()
        return time.perf_counter() - start


def _largest_case(names: list[str]) -> tuple[int, str]:
    """Of the shapes family, in float32 and float64 and backward where it applies, by the simulated device's counter."""
    from benchmarks import in_process
    from pytest_amdgpu.backends.sim.memory import Allocation

    peaks = []
    for name in names:
        listing = catalogue()[name]
        for dtype in {"float32", "float64"} & set(listing.forward):
            Allocation.peak_bytes = before = Allocation.live_bytes
            list(in_process.outcomes(OpCell(name, dtype, dtype in listing.backward, ("shapes",))))
            peaks.append((Allocation.peak_bytes - before, f"{name}/{dtype}"))
    return max(peaks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["time", "memory"])
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth op")
    options = parser.parse_args()
    names = list(catalogue())[:: options.every]
    if options.figure == "memory":
        peak, cell = _largest_case(names)
        print(f"the largest case takes {peak / 2**20:.0f} MiB, in {cell}")
        return int(peak > MOST_BYTES)
    backend = f"--amd-backend={options.backend}"
    from_opinfo = [name for name in names if catalogue()[name].source == "opinfo"]
    samples = _seconds(backend, f"--amd-ops={','.join(from_opinfo)}", "--amd-cases=opinfo", "--amd-depth=full")
    standard = _seconds(backend, f"--amd-ops={','.join(names)}", "--amd-cases=all", "--amd-depth=standard")
    print(f"standard takes {standard / samples:.2f} times as long as OpInfo's samples")
    return int(standard > MOST_RATIO * samples)


if __name__ == "__main__":
    sys.exit(main())
