"""A simulated device: torch's real dispatcher and autograd on host memory, correct unless a fault is planted."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import psutil
from packaging.version import Version

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.backends.protocol import Backend, DeviceInfo
from pytest_amdgpu.base.errors import SetupError

if TYPE_CHECKING:
    import torch

FAULTS_VARIABLE = "PYTEST_AMDGPU_SIM_FAULTS"
PATHS_VARIABLE = "PYTEST_AMDGPU_SIM_PATHS"


class Simulated(Backend):
    """The adapter for `--amd-backend=sim`."""

    onnx_providers = Cpu.onnx_providers

    def describe(self) -> list[DeviceInfo]:
        import torch

        if Version(torch.__version__).release < (2, 10):
            raise SetupError(
                f"the simulated device needs torch 2.10 or newer, and this is {torch.__version__}. "
                "Use a separate environment with a newer torch, or --amd-backend=cpu."
            )
        faults = os.environ.get(FAULTS_VARIABLE, "")
        return [
            DeviceInfo(
                0,
                "Simulated device with planted faults" if faults else "Simulated device",
                "simulated",
                software=True,
                memory_bytes=psutil.virtual_memory().total,
            )
        ]

    def open(self, index: int) -> torch.device:
        return open_device()

    def compiler(self) -> str:
        """Inductor's tracing, decompositions and split into forward and backward, run on this device's kernels."""
        return "" if self.predicts else "aot_eager_decomp_partition"

    def source(self) -> tuple[list[str], str]:
        """A script plants this run's faults and takes its paths, unless the variables are set where it runs."""
        arguments = [
            f"{keyword}=os.environ.get({variable!r}, {value!r})"
            for keyword, variable in (("faults", FAULTS_VARIABLE), ("paths", PATHS_VARIABLE))
            if (value := os.environ.get(variable))
        ]
        imports = [*(["import os"] if arguments else []), "from pytest_amdgpu.backends.sim import open_device"]
        return imports, f"open_device({', '.join(arguments)})"


def open_device(faults: str | None = None, *, paths: str | None = None) -> torch.device:
    """The simulated device, with the given faults planted and a GPU's paths taken; by default the environment's."""
    from pytest_amdgpu.backends.sim import device, gpu, planting

    planting.plant(os.environ.get(FAULTS_VARIABLE, "") if faults is None else faults)
    simulated = device.install()
    gpu.take(os.environ.get(PATHS_VARIABLE, "") if paths is None else paths, simulated)
    return simulated
