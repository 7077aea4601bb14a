"""The simulated device with every known issue of PyTorch's. Use it as `--amd-backend=faulty_pytorch:sim`."""

import contextlib

from pytorch_faults import imitating

from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES

open_device()
for_good = contextlib.ExitStack()
for_good.enter_context(imitating(*KNOWN_ISSUES))
