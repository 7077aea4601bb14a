"""Half precision in ops and models, and training in step with a CPU twin."""

import pytest

from pytest_amdgpu.matrix.document import CellKey
from pytest_amdgpu.session.cells import device_for_suites, parametrize, report
from pytest_amdgpu.workloads.tasks.cells import measure


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    parametrize(metafunc, "fp16")


def test_fp16(request: pytest.FixtureRequest, key: CellKey) -> None:
    report(request, measure(key, *device_for_suites(request)))
