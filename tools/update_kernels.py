"""Lists the kernels that each curated model reaches, for findings. Run it when a workload changes."""

import json

import torch

from pytest_amdgpu.numerics.tracing import OpRecorder
from pytest_amdgpu.results.findings.kernels import MODEL_KERNELS, kernels_of, role
from pytest_amdgpu.suites.workloads.runner import Runner
from pytest_amdgpu.suites.workloads.table import WORKLOADS
from pytest_amdgpu.suites.workloads.workload import workload


def roles_reached(name: str) -> list[str]:
    runner = Runner(workload(name, small=True), torch.device("cpu"))
    batch = runner.workload.batch()
    with OpRecorder() as recorder:
        runner.infer(batch)
        if WORKLOADS[name].is_trained:
            runner.train(batch)
    return sorted(set(map(role, kernels_of(op for op in recorder.ops if not op.startswith("profiler::")))))


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(roles_reached(name))}" for name in WORKLOADS)
    MODEL_KERNELS.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")
