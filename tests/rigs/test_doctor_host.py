"""The doctor on a machine with no GPU, a CUDA build of torch, torchvulkan on lavapipe, and PoCL."""

import importlib.util
import json
import subprocess
from pathlib import Path

import pytest

from benchmarks.interfaces import BACKENDS, DOCTOR, environment_without
from pytest_amdgpu.doctor.facts import STAGES


@pytest.fixture
def doctor(require, tmp_path):
    require(importlib.util.find_spec("pyopencl") and Path("/etc/OpenCL/vendors/pocl.icd").exists(), "pyopencl and PoCL")
    require(importlib.util.find_spec("torchvulkan"), "torchvulkan")

    def run(hidden, path="", **variables):
        environment = environment_without(tmp_path / "site", hidden)
        environment |= {
            "PYTHONPATH": f"{environment['PYTHONPATH']}:{path}",
            "HOME": str(tmp_path / "home"),
            **variables,
        }
        (tmp_path / "home").mkdir()
        done = subprocess.run([*DOCTOR, "--json"], env=environment, cwd=tmp_path, capture_output=True)
        diagnosis = json.loads(done.stdout)
        assert (done.returncode, done.stderr, diagnosis["usable"]) == (1, b"", [])
        assert list((tmp_path / "home").iterdir()) == []
        return diagnosis["facts"], {finding["id"]: finding for finding in diagnosis["findings"]}

    return run


def passed(probe):
    return tuple(step["name"] for step in probe["steps"] if step["status"] == "pass" and step["name"] in STAGES)


def test_a_cuda_build_is_no_rocm_build(doctor):
    facts, findings = doctor(BACKENDS)
    assert [id for id in findings if id != "not-listed"] == ["no-amd-gpu", "torch-wrong-build"]
    assert "is a CUDA build" in findings["torch-wrong-build"]["message"]
    assert "sm_80" in facts["torch"]["targets"]
    [pocl] = facts["opencl"]["devices"]
    assert ("Portable Computing Language" in pocl["name"], pocl["software"]) == (True, True)


def test_software_devices_compute_rightly_and_are_not_amds(doctor):
    facts, findings = doctor([], path=Path(__file__).with_name("opencl_double"))
    assert passed(facts["probes"]["vulkan"]) == passed(facts["probes"]["opencl"]) == STAGES
    assert [id for id, finding in findings.items() if finding["severity"] != "info"] == ["no-amd-gpu"]
    assert "software-device-only" in findings
    ours, pyopencls = facts["opencl"]["devices"][0], facts["probes"]["opencl"]["devices"][0]
    assert [ours[key] for key in ("name", "vendor", "driver")] == [
        pyopencls[key] for key in ("name", "vendor", "driver")
    ]


def test_no_opencl_platform_and_no_provider(doctor, tmp_path):
    (tmp_path / "empty").mkdir()
    facts, findings = doctor(["torch*"], OCL_ICD_VENDORS=str(tmp_path / "empty"))
    assert facts["opencl"]["devices"] == []
    assert "OCL_ICD_VENDORS" in findings["opencl-no-platform"]["fix"]
    assert "pytorch_ocl" in findings["opencl-no-provider"]["fix"]


def test_an_opencl_driver_that_crashes_as_it_loads(doctor, tmp_path):
    (tmp_path / "driver.c").write_text("__attribute__((constructor)) void load(void) { *(volatile int *)0 = 0; }")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "driver.so", "driver.c"], cwd=tmp_path, check=True)
    (tmp_path / "broken.icd").write_text(str(tmp_path / "driver.so"))
    _, findings = doctor(["torch*"], OCL_ICD_VENDORS=str(tmp_path))
    assert "SIGSEGV" in findings["opencl-no-platform"]["message"]


def test_a_backend_package_that_breaks_import_torch_is_named(doctor, tmp_path):
    metadata = tmp_path / "extra/torch_opencl-0.1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: torch-opencl\nVersion: 0.1.0")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_opencl = torch_opencl:_autoload")
    (tmp_path / "extra/torch_opencl.py").write_text("raise ImportError('_C.so: undefined symbol: _ZN3c10')")
    facts, findings = doctor(BACKENDS, path=tmp_path / "extra")
    assert next(iter(findings)) == "backend-breaks-import"
    assert findings["backend-breaks-import"]["fix"].endswith(" torch-opencl")
    assert "undefined symbol" in facts["torch_failure"]["detail"]
