"""Correct devices, at standard depth, and planted faults. docs/measurements.md has the command for every op."""

import subprocess
import sys
from pathlib import Path

import pytest

from pytest_amdgpu.results.catalogue import catalogue

CHECKOUT = Path(__file__).parents[2]
DELICATE = ("sgn", "nn.functional.instance_norm")  # a gradient of symbolic zeros, and a sum over a million images


@pytest.mark.parametrize(("dtypes", "every"), [("float32", 4), ("float16,bfloat16,float64,int64,bool", 16)])
def test_no_cell_fails_on_a_device_that_differs_as_a_correct_gpu_may(
    run_pytest, read_matrix, monkeypatch, dtypes, every
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    ops = f"--amd-ops={','.join([*list(catalogue())[::every], *DELICATE])}"
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests/rigs/conforming_gpu"))
    result = run_pytest("--amd-backend=conforming_gpu:sim", "--amd-suite=ops", f"--amd-dtypes={dtypes}", ops, "-q")
    cells = read_matrix()["cells"]
    assert [cell["id"] for cell in cells if cell["status"] not in ("pass", "unsupported", "not_applicable")] == []
    assert result.ret == 0
    assert sum(cell["metrics"].get("max_abs_error", 0) > 0 for cell in cells) > 50


def test_the_mutation_benchmark_meets_its_target():
    subprocess.run([sys.executable, "-m", "benchmarks", "mutations"], cwd=CHECKOUT, check=True)


def test_the_suites_of_todays_models_pass_on_that_device_too(run_pytest, read_matrix, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests/rigs/conforming_gpu"))
    result = run_pytest("--amd-backend=conforming_gpu:sim", "--amd-suite=kernels,multi_gpu", "--amd-depth=quick", "-q")
    assert result.ret == 0
    assert sum(cell["status"] == "pass" for cell in read_matrix()["cells"]) > 40
