"""TorchScript, ONNX Runtime, and the features that a backend may lack."""

import pytest

from pytest_amdgpu.matrix.document import CellKey
from pytest_amdgpu.session.cells import device_for_suites, parametrize, report
from pytest_amdgpu.workloads.tasks.cells import measure


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    parametrize(metafunc, "export")


def test_export(request: pytest.FixtureRequest, key: CellKey) -> None:
    report(request, measure(key, *device_for_suites(request)))
