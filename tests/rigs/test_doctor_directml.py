"""The doctor with the real torch-directml plugin on Linux."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def doctor(null_adapter_libraries, tmp_path):
    def run(libraries=null_adapter_libraries, **variables):
        environment = {**os.environ, "LD_LIBRARY_PATH": str(libraries), **variables}
        command = [sys.executable, "-m", "pytest_amdgpu", "doctor", "--json"]
        done = subprocess.run(command, env=environment, capture_output=True)
        diagnosis = json.loads(done.stdout)
        assert (done.returncode, done.stderr, list(diagnosis["facts"]["probes"])) == (1, b"", ["directml"])
        return diagnosis["facts"]["probes"]["directml"], diagnosis["findings"]

    return run


def test_plain_linux(doctor, tmp_path):
    _, findings = doctor(libraries=tmp_path)
    assert [finding["id"] for finding in findings] == ["directml-on-linux", "no-amd-gpu"]
    assert "libd3d12.so" in findings[0]["message"]


def test_the_wheels_own_stubs_fail_in_device_count(doctor):
    probe, findings = doctor(libraries=Path(importlib.util.find_spec("torch_directml").origin).parent)
    # The stubs return whatever is in a register, so the plugin either raises or follows a null pointer.
    assert probe["steps"][-1]["status"] in ("crash", "error")
    assert findings[0]["id"] == "directml-on-linux"


@pytest.mark.parametrize("adapters", ["none", "software"])
def test_no_adapter(doctor, adapters):
    _, findings = doctor(NULL_ADAPTERS=adapters)
    assert findings[0]["id"] == "directml-no-adapter"


def test_of_three_adapters_amds_discrete_one_is_probed_and_found_to_compute_nothing(doctor):
    probe, findings = doctor(NULL_ADAPTERS="intel,amd-integrated,amd")
    assert ([device["vendor"] for device in probe["devices"]], probe["chosen"]) == (["Intel", "AMD", "AMD"], 2)
    assert [step["status"] for step in probe["steps"]] == ["pass"] * 4 + ["mismatch"] * 7
    assert [finding["id"] for finding in findings] == ["wrong-results", "not-amd-hardware"]
