"""The workload suites on correct devices. The ops suite has tests of its own."""

import pytest

SUITES = ("fallback", "fp16", "memory", "throughput", "export")


@pytest.mark.parametrize("backend", ["sim", "cpu"])
def test_every_suite_passes(run_pytest, read_matrix, monkeypatch, backend):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    result = run_pytest(f"--amd-backend={backend}", f"--amd-suite={','.join(SUITES)}", "--amd-depth=quick", "-q")
    cells = read_matrix()["cells"]
    assert result.ret == 0
    assert {cell["suite"] for cell in cells} == set(SUITES)
    # Some processors have no half-precision LSTM.
    lacking = {cell["name"] for cell in cells if cell["status"] != "pass"}
    assert lacking <= {"pinned_memory", "torch.distributed", "optim.SparseAdam", "lstm", "lstm.autocast"}
    timed = [cell for cell in cells if cell["suite"] == "throughput" and cell["status"] == "pass"]
    assert all(cell["metrics"]["samples_per_second"] > 0 for cell in timed)
    assert len(timed) > 35
