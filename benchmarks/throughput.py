"""The throughput suite's figure against a bare synchronised loop, measured turn and turn about."""

import statistics
import sys
import time

from pytest_amdgpu.backends.sim import Simulated
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.results.outcomes import deciding_case
from pytest_amdgpu.suites.test_throughput import TimeWorkload
from pytest_amdgpu.suites.workloads.recipes import WorkloadChoice
from pytest_amdgpu.suites.workloads.runner import Runner
from pytest_amdgpu.suites.workloads.workload import workload

TOLERANCE = 0.05
_TURNS, _STEPS = 7, 400


def main() -> int:
    backend = Simulated()
    backend.device = backend.open(0)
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
    print(f"the suite reports {ratio:.3f} times a bare loop's samples a second")
    return int(abs(ratio - 1) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
