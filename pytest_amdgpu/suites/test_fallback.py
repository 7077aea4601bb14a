"""Which aten ops of each workload and optimizer run on the CPU, by phase."""

import pytest

from pytest_amdgpu.matrix.document import CellKey
from pytest_amdgpu.session.cells import device_for_suites, parametrize, report
from pytest_amdgpu.workloads.tasks.cells import measure


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    parametrize(metafunc, "fallback")


def test_fallback(request: pytest.FixtureRequest, key: CellKey) -> None:
    report(request, measure(key, *device_for_suites(request)))
