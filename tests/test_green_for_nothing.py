"""A run that has checked nothing, or has put an answer in the wrong place, is not green."""

import json

import pytest

from pytest_amdgpu.cli import main

pytestmark = pytest.mark.end_to_end

OPS = ("--amd-backend=sim", "--amd-suite=ops", "--amd-depth=quick")


def test_a_cell_that_is_interrupted_leaves_no_answer_for_the_next(pytester, run_pytest, read_matrix):
    pytester.makeconftest(
        """
        import pytest
        def pytest_collection_modifyitems(items):
            for item in items:
                if "ops/cos/" in item.nodeid:
                    item.add_marker(pytest.mark.timeout(2))
        """
    )
    options = (*OPS, "--amd-dtypes=float32", "--amd-ops=abs,cos,exp,sin,tanh", "-k", "forward", "--reruns=1")
    assert run_pytest(*options, faults="compile=3@cos; scale=1.1@tanh").ret == 1
    found = {cell["name"]: (cell["status"], cell["aten_ops"]) for cell in read_matrix()["cells"]}
    assert found.pop("cos") in (("not_run", []), ("pass", ["aten::cos"])), "its rerun may be in time"
    assert found == {op: ("mismatch" if op == "tanh" else "pass", [f"aten::{op}"]) for op in found}


@pytest.mark.parametrize("backend", ["sim", "cpu"])
def test_taking_the_device_is_not_using_it(pytester, run_pytest, backend):
    pytester.makepyfile(
        """
        import torch
        def test_idle(amd_device): assert amd_device.type
        def test_idle_block(amd):
            with amd.no_cpu_fallback(): amd.device
        def test_uses(amd_device):
            assert torch.ones(1, device=amd_device).item() == 1
            assert not torch.overrides.has_torch_function((torch.ones(1),)), "the watch would change torch's paths"
        """
    )
    result = run_pytest(f"--amd-backend={backend}", "-k", "idle")
    assert result.ret == 4
    result.stdout.fnmatch_lines(["ERROR: *no test ran on the device*"])
    assert run_pytest(f"--amd-backend={backend}").ret == 0


def test_a_speed_gate_that_compared_nothing_is_an_error(pytester, run_pytest):
    pytester.makepyfile("import time\ndef test(amd): amd.benchmark(lambda: time.sleep(0.01))")
    assert run_pytest("--amd-backend=cpu", "--amd-report=first").ret == 0
    result = run_pytest("--amd-backend=cpu", "--amd-throughput-baseline=first/matrix.json", "-n1")
    assert result.ret == 4
    result.stdout.fnmatch_lines(["ERROR: --amd-throughput-baseline: no test was timed in both runs*"])


def test_a_shard_that_is_rerun_in_part_does_not_merge_as_complete(pytester, capsys, monkeypatch):
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", "spoil@neg")
    options = (*OPS, "--amd-dtypes=int64", "--amd-ops=abs,flip,neg,sign")
    for number, more in ((2, ()), (1, ()), (1, ("--lf",))):
        pytester.runpytest_subprocess(*options, f"--amd-shard={number}/2", f"--amd-report=shard{number}", *more)
    assert [cell["name"] for cell in json.loads((pytester.path / "shard1/matrix.json").read_bytes())["cells"]] == [
        "neg"
    ]
    capsys.readouterr()
    assert main(["merge", "shard1", "shard2", "--out", "all.json"]) != 0
    assert "incomplete" in capsys.readouterr().err


def test_last_failed_reruns_a_suites_cell_beside_the_users_own_test_in_any_shard(pytester, monkeypatch):
    pytester.makepyfile(test_mine="def test_other(amd_device): pass\ndef test_mended(amd_device): pass")
    failed = ["test_mine.py::test_mended", "suites/test_ops.py::test_op[ops/neg/int64/forward]"]
    pytester.makefile("", **{".pytest_cache/v/cache/lastfailed": json.dumps(dict.fromkeys(failed, True))})
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", "spoil@neg")
    options = (*OPS, "--amd-dtypes=int64", "--amd-ops=abs,neg", "test_mine.py", "--lf", "--amd-shard=1/2")
    pytester.runpytest_subprocess(*options).assert_outcomes(passed=1, failed=1)
