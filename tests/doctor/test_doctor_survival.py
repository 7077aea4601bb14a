"""The whole command, against a torch and drivers that really fail, crash and hang."""

import json
import subprocess
import sys

import machines as m
import psutil
import pytest

from benchmarks.interfaces import DOCTOR, TORCH, environment_without
from pytest_amdgpu.doctor.facts import STAGES
from pytest_amdgpu.doctor.probing import run_child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs links and signals")

# Only as much of a ROCm build as it takes to reach the driver.
ROCM_TORCH = """
import ctypes, os, sys, time, types
__version__ = "2.5.1+rocm6.2"
version = types.SimpleNamespace(hip="6.2.41133", cuda=None)
_C = types.SimpleNamespace(_cuda_getArchFlags=lambda: "gfx90a:xnack+ gfx1030")
card = types.SimpleNamespace(name="AMD Radeon RX 6600", gcnArchName="gfx1032", total_memory=1)
def is_available():
    {}
cuda = types.SimpleNamespace(is_available=is_available, device_count=lambda: 1, get_device_properties=lambda _: card)
backends = __config__ = None
def __getattr__(name):
    os.abort()
"""


@pytest.fixture(scope="module")
def without_torch(tmp_path_factory):
    environment = environment_without(tmp_path_factory.mktemp("site") / "packages", (*TORCH, "pyopencl*"))
    return environment | {"OCL_ICD_VENDORS": str(tmp_path_factory.mktemp("no-drivers"))}


@pytest.fixture
def doctor(without_torch, tmp_path):
    def run(files, *arguments, **variables):
        m.write(tmp_path / "site", files)
        environment = without_torch | variables | {"PYTHONPATH": f"{tmp_path}/site:{without_torch['PYTHONPATH']}"}
        done = subprocess.run([*DOCTOR, "--json", *arguments], env=environment, cwd=tmp_path, capture_output=True)
        assert (done.returncode, done.stderr) == (1, b"")
        diagnosis = json.loads(done.stdout)
        return diagnosis["facts"], diagnosis["findings"]

    return run


def test_with_no_torch(doctor):
    facts, findings = doctor({})
    assert (findings[0]["id"], facts["torch"], facts["probes"]) == ("torch-missing", None, {})


@pytest.mark.parametrize(
    ("source", "evidence"),
    [
        ("raise OSError('libtorch_hip.so: cannot open\\nshared object')", "OSError: libtorch_hip.so: cannot open"),
        ("import ctypes; ctypes.string_at(0)", "died with SIGSEGV"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import os; os._exit(0)", "exit code 0"),
        ("def (", "SyntaxError"),
    ],
)
def test_with_a_torch_that_does_not_import(doctor, source, evidence):
    _, findings = doctor({"torch/__init__.py": source})
    assert findings[0]["id"] == "torch-import-fails"
    assert evidence in findings[0]["message"]


def test_a_crash_in_is_available_keeps_its_last_words_and_the_build(doctor):
    abort = "os.write(2, b'\\xff\\0 hipErrorNoBinaryForGpu: Unable to find code object'); os.abort()"
    facts, findings = doctor({"torch/__init__.py": ROCM_TORCH.format(abort)})
    assert facts["torch"]["targets"] == ["gfx90a", "gfx1030"]
    assert facts["probes"]["rocm"]["steps"][-1]["status"] == "crash"
    assert "gfx-target-missing" in [finding["id"] for finding in findings]


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "hang", ["time.sleep(600)", "while True: os.write(1, b'x' * 9999)", "os.closerange(0, 99); time.sleep(600)"]
)
def test_a_driver_that_hangs_is_ended(doctor, tmp_path, hang):
    source = ROCM_TORCH.format(f"print(os.getpid(), file=open('pid', 'w'), flush=True)\n    {hang}")
    facts, findings = doctor({"torch/__init__.py": source}, "--timeout=1")
    last = facts["probes"]["rocm"]["steps"][-1]
    assert (last["name"], last["status"]) == ("list devices", "timeout")
    assert "probe-hung" in [finding["id"] for finding in findings]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_backend_without_a_device_gives_its_problem_and_code_but_not_its_fix(tmp_path, monkeypatch):
    m.write(tmp_path, {"torch/__init__.py": ROCM_TORCH.format("pass"), "torch_directml.py": "device_count = int"})
    monkeypatch.syspath_prepend(tmp_path)
    failure = run_child("directml", 30).probe.failure
    assert (failure.detail, failure.code) == ("DirectML lists no adapter", "no_adapter")


def test_no_kernel_is_launched_on_a_gpu_that_an_override_endangers(tmp_path, monkeypatch):
    m.write(tmp_path, {"torch/__init__.py": ROCM_TORCH.format("return True")})
    monkeypatch.syspath_prepend(tmp_path)
    assert [step.status for step in run_child("built-in", 30, spare_rocm=True).probe.steps] == ["pass", "pass"]
    assert run_child("built-in", 30).probe.steps[-1].status == "crash"


def test_no_name_path_or_unrelated_variable_is_shown_and_nothing_is_written(doctor, tmp_path):
    source = "raise OSError('/home/ada/env/x.so, /scratch/ada-k/y on DESKTOP-4F7K2QM')"
    (tmp_path / "home").mkdir()
    variables = {"LOGNAME": "ada", "ROCM_TOKEN": "hunter2", "LD_LIBRARY_PATH": "/data/ada/rocm/\udcff"}
    facts, findings = doctor(
        {"torch/__init__.py": source}, HOME=f"{tmp_path}/home", TMPDIR=f"{tmp_path}/home", **variables
    )
    assert facts["torch_failure"]["detail"] == "OSError: ~/env/x.so, /scratch/<hidden>-k/y on <hidden>"
    assert facts["variables"]["LD_LIBRARY_PATH"] == "/data/<hidden>/rocm/?"
    assert "hunter2" not in json.dumps([facts, findings])
    assert list((tmp_path / "home").iterdir()) == []


def test_each_stage_sees_its_own_fault_and_a_crash_ends_the_probe(monkeypatch):
    faults = "scale=1.05@add; scale=1.05@convolution; scale=1.05@native_batch_norm; abort@mm if dtype=float16"
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
    statuses = {step.name: step.status for step in run_child("sim", 60).probe.steps}
    wrong = dict.fromkeys(["elementwise", "convolution", "batchnorm"], "mismatch")
    assert {stage: statuses[stage] for stage in STAGES} == dict.fromkeys(STAGES, "pass") | wrong | {"float16": "crash"}
