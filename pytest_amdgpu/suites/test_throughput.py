"""Samples a second in training and inference, through pytest-benchmark."""

from typing import Any

import pytest

from pytest_amdgpu.matrix.document import CellKey
from pytest_amdgpu.session.cells import device_for_suites, parametrize, report
from pytest_amdgpu.workloads.tasks.throughput_report import CLOCK, measure


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    parametrize(metafunc, "throughput")


@pytest.mark.benchmark(timer=CLOCK, group="amdgpu: one step")
def test_throughput(request: pytest.FixtureRequest, key: CellKey, benchmark: Any) -> None:
    report(request, measure(key, *device_for_suites(request), benchmark))
