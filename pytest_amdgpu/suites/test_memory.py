"""Whether memory grows from step to step, with fixed and with changing shapes."""

import pytest

from pytest_amdgpu.matrix.document import CellKey
from pytest_amdgpu.session.cells import device_for_suites, parametrize, report
from pytest_amdgpu.workloads.tasks.cells import measure


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    parametrize(metafunc, "memory")


def test_memory(request: pytest.FixtureRequest, key: CellKey) -> None:
    report(request, measure(key, *device_for_suites(request)))
