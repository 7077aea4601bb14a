"""Hangs and memory faults, as ROCm reports them, on a simulated device that counts how often it met them."""

import pytest

from pytest_amdgpu.process import gpu_faults
from pytest_amdgpu.results.causes import Cause

DRIVER = """
import os, sys, time
from pytest_amdgpu.backends.sim import kernels, open_device

open_device()
HANG = "HW Exception by GPU node-1 (Agent handle: 0x55) reason :GPU Hang"
has_failed = []

def misbehave(op, args, kwargs, run):
    name = op._opname
    if has_failed:
        raise RuntimeError(has_failed[0])
    if name in ("sin", "cos", "tan", "tanh", "erf"):
        with open("met", "a") as met:
            print(name, file=met)
    if name in ("sin", "tan"):
        os.write(2, (HANG if name == "sin" else "Memory access fault by GPU node-1").encode())
        os.abort()
    if name == "erf":
        time.sleep(600)
    if name == "cos":
        if os.environ.get("AMD_LOG_LEVEL"):
            os.write(2, b":1:rocdevice.cpp: HW Exception Error\\n")
        has_failed.append("HIP error: unspecified launch failure")
    if name == "tanh":
        has_failed.append("HIP error: an illegal memory access was encountered")
    return misbehave(op, args, kwargs, run) if has_failed else run(args, kwargs)

kernels.hooks.append(misbehave)
"""


@pytest.mark.end_to_end
def test_each_has_its_cause_and_no_hang_is_run_twice(pytester, run_pytest, read_matrix):
    pytester.makepyfile(driver=DRIVER)
    options = ("--amd-suite=ops", "--amd-ops=sin,cos,tan,tanh,erf", "--amd-dtypes=fp32", "--amd-depth=quick")
    assert run_pytest("--amd-backend=driver:sim", *options, "-k", "forward", "--amd-timeout=1").ret == 1
    codes = {cell["name"]: [problem["code"] for problem in cell["problems"]] for cell in read_matrix()["cells"]}
    assert codes == {
        **{name: ["gpu_hang"] for name in ("sin", "cos")},
        **{name: ["gpu_memory_fault"] for name in ("tan", "tanh")},
        "erf": ["hung"],
    }
    met = (pytester.path / "met").read_text().split()
    assert [met.count(name) for name in ("sin", "cos", "erf")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("log", "fault"),
    [
        (":1:palvirtual.cpp :460 : PAL failed to submit CMD! result:-7", Cause.GPU_HANG),
        ("PAL failed to submit CMD!", Cause.GPU_HANG),
        ("PAL failed to finalize a command buffer! result: -28", Cause.GPU_HANG),
        ("PAL failed to submit CMD! result:-5\nPAL failed to finalize a command buffer! result: -28", None),
    ],
)
def test_a_dead_queue_on_windows_is_never_replayed_and_is_a_hang_unless_memory_ran_out(log, fault):
    assert gpu_faults.has_reset_the_gpu(log)
    assert gpu_faults.fault_in(log) is fault


@pytest.mark.parametrize(("level", "added"), [("", {"AMD_LOG_LEVEL": "1"}), ("0", {"AMD_LOG_LEVEL": "1"}), ("3", {})])
def test_a_child_always_logs_hips_errors(monkeypatch, level, added):
    monkeypatch.setenv("AMD_LOG_LEVEL", level)
    assert gpu_faults.unset_logging_variables() == added
