"""The simulated device with every known fault of PyTorch's. Use it as `--amd-backend=faulty_pytorch:sim`."""

import contextlib

from pytorch_faults import imitating

from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.results.known_issues import KNOWN_FAULTS

open_device()
for_good = contextlib.ExitStack()
for_good.enter_context(imitating(*KNOWN_FAULTS))
