"""How much of the ops suite's time on the conforming device is in kernels and copies, which limits its speed."""

import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest import mock

from benchmarks import in_process
from benchmarks.speed import EVERY, ROOT
from pytest_amdgpu.backends.sim import kernels
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.verdict import Trial

_nanoseconds: Counter[str] = Counter()


def timed(what: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any) -> Any:
        start = time.perf_counter_ns()
        try:
            return function(*args)
        finally:
            _nanoseconds[what] += time.perf_counter_ns() - start

    return wrapper


def run_cells() -> None:
    for name, listing in list(catalogue().items())[::EVERY]:
        for backward, dtypes in ((False, listing.forward), (True, listing.backward)):
            for dtype in dtypes:
                list(in_process.outcomes(OpCell(name, dtype, backward)))


def main() -> None:
    warnings.simplefilter("ignore")
    sys.path.append(str(ROOT / "tests/rigs/conforming_gpu"))
    import_module("conforming_gpu")
    kernels.hooks.insert(0, timed("the device's kernels and copies", lambda _, args, kwargs, run: run(args, kwargs)))
    with mock.patch.object(Trial, "prepare", timed("the CPU's run of each case", Trial.prepare)):
        timed("all", run_cells)()
    total = _nanoseconds.pop("all")
    for what, spent in _nanoseconds.items():
        print(f"{what}: {spent / total:.0%}")


if __name__ == "__main__":
    main()
