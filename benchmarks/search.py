"""How long the search takes to make a call, as a share of the time that running and judging it takes.

Run it as `python -m benchmarks.search`. The device is `sim`, and both times are this process's own.
"""

import random
import time
import warnings

from benchmarks import in_process
from pytest_amdgpu.checks.one_call import check_call
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.suites.search.building import Target
from pytest_amdgpu.suites.search.sources import GENERATORS, Source

_CALLS_OF_AN_OP = 10
_GOAL = 0.1


def making_share(most_elements: int) -> float:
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


def main() -> None:
    warnings.simplefilter("ignore")
    making_share(2**8)  # the first calls import parts of torch
    for depth, most_elements in {"quick": 2**16, "standard": 2**25}.items():
        share = making_share(most_elements)
        print(f"At {depth} depth, making a call takes {share:.3f} of the time of running and judging it.")
        assert share < _GOAL


if __name__ == "__main__":
    main()
