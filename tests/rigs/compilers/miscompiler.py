"""The simulated device, with a compiler whose code has faults that eager mode is free of.

MISCOMPILED holds planted faults, as PYTEST_AMDGPU_SIM_FAULTS does. MISCOMPILED_IN limits them to some graphs:
`backward`, `dynamic`, or the name of an op that the graph must also hold.
"""

import os

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from pytest_amdgpu.backends.sim import FAULTS_VARIABLE, Simulated, open_device, planting


def generate(graph, inputs, phase):
    traits = {"", phase, *(getattr(node.target, "_opname", "") for node in graph.graph.nodes)}
    if any(isinstance(value, torch.SymInt) for value in inputs):
        traits.add("dynamic")

    def run(*args):
        planting.plant(os.environ.get("MISCOMPILED", "") if os.environ.get("MISCOMPILED_IN", "") in traits else "")
        try:
            return graph(*args)
        finally:
            planting.plant(os.environ.get(FAULTS_VARIABLE, ""))

    return make_boxed_func(run)


torch._dynamo.register_backend(
    aot_autograd(
        fw_compiler=lambda graph, inputs: generate(graph, inputs, "forward"),
        bw_compiler=lambda graph, inputs: generate(graph, inputs, "backward"),
    ),
    "miscompiler",
)


class Miscompiling(Simulated):
    def __init__(self):
        self.device = open_device()

    def compiler(self):
        return "miscompiler"

    def source(self):
        return ["import miscompiler"], "miscompiler.open_device()"
