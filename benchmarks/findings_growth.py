"""The time and memory of `findings` on ten times a matrix, to those on the matrix itself."""

import argparse
import contextlib
import io
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from msgspec.structs import replace

from pytest_amdgpu.cli import main as command
from pytest_amdgpu.results.document import Cell, Matrix
from pytest_amdgpu.results.storage import encode, read_matrix

LIMIT = 12


def _copy(cell: Cell, number: int) -> Cell:
    """With ops and kernels of its own, so that the findings multiply too."""
    name, ops = f"{cell.name}{number}", [op.replace("::", f"::k{number}") for op in cell.aten_ops]
    return replace(cell, id=f"{cell.suite}/{name}/{cell.dtype}/{cell.phase}", name=name, aten_ops=ops)


def _cost(matrix: Matrix, times: int, path: Path) -> tuple[float, int]:
    path.write_bytes(encode(replace(matrix, cells=[_copy(cell, n) for n in range(times) for cell in matrix.cells])))

    def run() -> float:
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            if command(["findings", str(path)]):
                sys.exit("The command failed.")
        return time.process_time() - start

    seconds = min(run() for _ in range(3))
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", type=Path)
    matrix = read_matrix(parser.parse_args().matrix)
    with tempfile.TemporaryDirectory() as folder:
        once, tenfold = (_cost(matrix, times, Path(folder) / "matrix.json") for times in (1, 10))
    ratios = [large / small for small, large in zip(once, tenfold, strict=True)]
    print(f"ten times the cells: {ratios[0]:.1f} times the time, {ratios[1]:.1f} times the memory")
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
