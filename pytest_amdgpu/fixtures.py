"""The fixtures."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import torch

    from pytest_amdgpu.api.amd import Amd
    from pytest_amdgpu.session.run import Run


def active_run(config: pytest.Config) -> Run:
    """An idle run never gets here, and so imports none of the session."""
    from pytest_amdgpu.session.start import run_of

    return run_of(config)


@pytest.fixture
def amd(request: pytest.FixtureRequest) -> Iterator[Amd]:
    """The checks, such as assert_matches_cpu and no_cpu_fallback, on amd_device. Skips if there is none."""

    def benchmark() -> object:
        return request.getfixturevalue("benchmark") if request.config.pluginmanager.has_plugin("benchmark") else None

    run = active_run(request.config)
    device = run.open_or_skip(None).device
    from pytest_amdgpu.checks.current_device import as_current_device  # torch may be missing until here

    with as_current_device(device):
        yield run.amd(None, benchmark)


@pytest.fixture(scope="session")
def amd_device(pytestconfig: pytest.Config) -> torch.device:
    """The device that --amd-backend selects, or else the first usable AMD GPU. Skips if there is none."""
    return active_run(pytestconfig).open_or_skip(None).device


@pytest.fixture(scope="session")
def dml_device(pytestconfig: pytest.Config) -> torch.device:
    """An AMD GPU through torch-directml. Skips if there is none."""
    return active_run(pytestconfig).open_or_skip("directml").device


@pytest.fixture(scope="session")
def rocm_device(pytestconfig: pytest.Config) -> torch.device:
    """An AMD GPU through ROCm. Skips if there is none."""
    return active_run(pytestconfig).open_or_skip("rocm").device


@pytest.fixture(scope="session")
def opencl_device(pytestconfig: pytest.Config) -> torch.device:
    """An AMD GPU through pytorch_ocl. Skips if there is none."""
    return active_run(pytestconfig).open_or_skip("opencl").device
