"""Real OpenCL discovery on PoCL, and a double of pytorch_ocl."""

import importlib.util
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def pocl(require):
    require(importlib.util.find_spec("pyopencl") and Path("/etc/OpenCL/vendors/pocl.icd").exists(), "pyopencl and PoCL")


def test_pocl_is_found_and_refused(run_pytest):
    result = run_pytest("--amd-backend=opencl")
    assert result.ret == 4
    result.stderr.fnmatch_lines(["*found 0: *on Portable Computing Language (software)*--amd-any-vendor*"])


def test_a_missing_pytorch_ocl_is_explained(run_pytest):
    result = run_pytest("--amd-backend=opencl", "--amd-any-vendor")
    assert result.ret == 4
    result.stderr.fnmatch_lines(["*pytorch_ocl does not load*not on PyPI*"])


def test_its_fallbacks_and_known_faults_are_found(run_pytest, read_matrix, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("opencl_double")))
    args = ("--amd-backend=opencl", "--amd-any-vendor", "--amd-suite=ops", "--amd-dtypes=fp32,int64", "-k", "forward")
    run_pytest(*args, "--amd-ops=add,sin,round,mul,uniform,softmax")
    matrix = read_matrix()

    def kinds(name, dtype="float32"):
        return {
            (problem["status"], problem["kind"])
            for problem in matrix["by_id"][f"ops/{name}/{dtype}/forward"]["problems"]
        }

    assert (matrix["evidence"], matrix["environment"]["device"]) == ("software", "ocl:0")
    assert kinds("add") == set()
    assert matrix["by_id"]["ops/sin/float32/forward"]["fallback_ops"] == ["aten::sin.out"]
    assert ("mismatch", "ties") in kinds("round")
    assert ("mismatch", "Python scalar") in kinds("mul", "int64")
    assert ("mismatch", "in-place into a view") in kinds("uniform")
    assert ("crash", "empty") in kinds("softmax")


def test_its_refusals_are_classed_and_a_failed_build_keeps_its_log(pytester, run_pytest, read_matrix, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("opencl_double")))
    pytester.makepyfile("import torch\ndef test_large(amd_device): torch.empty(1 << 31, device=amd_device)")
    args = ("--amd-backend=opencl", "--amd-any-vendor", "--amd-suite=ops", "--amd-dtypes=fp32,fp16", ".")
    run_pytest(*args, "--amd-ops=tanh,amax,erf", "--amd-cases=opinfo,shapes", "-k", "forward or large")
    cells = {cell["id"].removeprefix("ops/").removesuffix("/forward"): cell for cell in read_matrix()["cells"]}
    statuses = {name: cells[name]["status"] for name in ("tanh/float16", "amax/float32", "erf/float32")}
    assert statuses == {"tanh/float16": "unsupported", "amax/float32": "pass", "erf/float32": "error"}
    assert {problem["status"] for problem in cells["amax/float32"]["problems"]} == {"unsupported"}
    assert "error: erf is not supported" in cells["erf/float32"]["detail"]
    assert [p["code"] for cell in cells.values() if cell["suite"] == "models" for p in cell["problems"]] == [
        "out_of_memory"
    ]


def test_another_device_than_the_described_one_is_refused(run_pytest, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("opencl_double")))
    monkeypatch.setenv("OPENCL_DOUBLE_OPENS", "GeForce on NVIDIA CUDA")
    result = run_pytest("--amd-backend=opencl", "--amd-any-vendor")
    assert result.ret == 4
    result.stderr.fnmatch_lines(["*device 0 is GeForce on NVIDIA CUDA, where pyopencl has *"])
