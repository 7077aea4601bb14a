"""The `limits` family of the ops suite. Most cases here are scaled down, since the real ones take seconds each."""

import subprocess
import sys
from unittest import mock

import pytest

from benchmarks import in_process
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.suites.ops import limit_steps
from pytest_amdgpu.suites.ops.limit_cases import LIMITS, LimitCell, extents_of

LAYER_NORM = "nn.functional.layer_norm"
pytestmark = pytest.mark.filterwarnings("ignore")


def outcomes(name, extents, faults="", backward=False, **options):
    cell = LimitCell(name, "float16", backward, extents, **{"is_on_the_host": True, **options})
    open_device(faults)
    try:
        return [step.run() for step in limit_steps.plan_limits(in_process.CONTEXT, cell)]
    finally:
        open_device("")


def scaled_down(name, rows):
    extents = extents_of(name, "float16", False, "standard")
    return [extent._replace(rows=rows, row=tuple(min(n, 8) for n in extent.row), elements=rows) for extent in extents]


@pytest.mark.parametrize("name", LIMITS)
def test_each_op_repeats_its_period_on_a_sound_device(name):
    assert "float16" in catalogue()[name].backward
    for backward in (False, True):
        assert {outcome.status for outcome in outcomes(name, scaled_down(name, 200), backward=backward)} == {"pass"}


def test_a_bug_from_2_to_the_23_rows_is_found_at_the_default_depth():
    """pytorch#184826."""
    extents = extents_of(LAYER_NORM, "float16", False, "standard")
    first, *larger = outcomes(LAYER_NORM, extents, f"spoil_last@native_layer_norm if rows={2**23}")
    assert first.status == "mismatch"
    assert [outcome.notes[0].endswith("a smaller case failed.") for outcome in larger] == [True, True]


def test_the_script_fails_only_while_the_bug_is_there(tmp_path, monkeypatch):
    fault = "spoil_last@_softmax if rows=100"
    (tmp_path / "script.py").write_text(outcomes("softmax", scaled_down("softmax", 200), fault)[0].script)
    for faults, expected in ((fault, "AssertionError: in the 200 rows"), ("", "OK")):
        monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
        ran = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
        assert expected in ran.stdout + ran.stderr


def test_gigabytes_are_reported_as_not_run_without_the_room():
    extents = extents_of("add", "float16", False, "standard")
    with mock.patch.object(in_process.CONTEXT.backend, "memory_free", return_value=8 << 30):
        (outcome,) = outcomes("add", extents, "abort@add", is_on_the_host=False)
    assert outcome.status is None
    assert "2^31 elements and 2^32 bytes was not run: it needs 12 GiB, and the device" in outcome.notes[0]


def test_a_case_that_would_run_too_long_on_a_gpu_is_not_run(monkeypatch):
    monkeypatch.setattr(limit_steps, "_MOST_SECONDS", 0)
    outcome = outcomes("sum", scaled_down("sum", 6400), "raise@sum if rows=100", is_on_the_host=False)[0]
    assert outcome.status is None
    assert "risk a reset" in outcome.notes[0]
