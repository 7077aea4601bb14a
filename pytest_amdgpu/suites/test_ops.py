"""Every op, in every dtype that applies, forward and backward, against the CPU."""

import pytest

from pytest_amdgpu.matrix.document import CellKey
from pytest_amdgpu.ops.suite import measure
from pytest_amdgpu.session.cells import device_for_suites, parametrize, report


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    parametrize(metafunc, "ops")


def test_op(request: pytest.FixtureRequest, key: CellKey) -> None:
    report(request, measure(key, *device_for_suites(request)))
