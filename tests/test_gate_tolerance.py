"""A baseline tolerates what it lists, and what it is too old to list, and nothing else."""

import json
from pathlib import Path

import pytest

from pytest_amdgpu.results.baseline import Baseline, Entry, Origin, encode, read_baseline, updated
from pytest_amdgpu.results.coverage import Coverage
from pytest_amdgpu.results.document import CellKey, Problem
from pytest_amdgpu.results.gate import Gate

pytestmark = pytest.mark.end_to_end

GATED = ("--amd-backend=sim", "--amd-baseline=base.json")
UPDATE = "--amd-update-baseline"
SAMPLES = Path(__file__).parent / "samples"


def as_version_1(path):
    saved = json.loads(path.read_text())
    cells = {
        key: {name: entry[name] for name in ("status", "placement") if name in entry}
        for key, entry in saved["cells"].items()
    }
    path.write_text(json.dumps({"format_version": 1, "kind": "baseline", "cells": cells}))


def test_a_listed_fault_may_not_spread_to_other_cases(run_pytest):
    options = (*GATED, "--amd-suite=ops", "--amd-ops=exp2", "--amd-dtypes=float32", "-k", "forward")
    assert run_pytest(*options, UPDATE, faults="scale=1.1@exp2 if transposed").ret == 0
    assert run_pytest(*options, faults="scale=1.2@exp2 if transposed").ret == 0
    result = run_pytest(*options, faults="scale=1.1@exp2")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["  ops/exp2/float32/forward: new mismatch (opinfo*not in base.json"])


def test_a_listed_model_may_not_gain_a_wrong_op_before_or_after_the_first(pytester, run_pytest):
    pytester.makepyfile(
        test_mine="""
        import pytest, torch
        from torch import nn

        @pytest.mark.parametrize("layers", ["before", "after", "same"])
        def test(amd, layers):
            first = nn.Softplus() if layers == "before" else nn.Identity()
            last = nn.SiLU() if layers == "after" else nn.Identity()
            amd.assert_matches_cpu(nn.Sequential(first, nn.Tanh(), last), torch.linspace(-1, 1, 9))
        """
    )
    assert run_pytest(*GATED, UPDATE, faults="scale=1.1@tanh").ret == 0
    result = run_pytest(*GATED, faults="scale=1.1@tanh,softplus,silu")
    result.assert_outcomes(failed=2, xfailed=1)
    result.stdout.fnmatch_lines(["  *test[[]after[]]*new mismatch*silu*", "  *test[[]before[]]*new mismatch*softplus*"])


CHANGING = """
import os, pytest, pytest_amdgpu, torch
CHANGED = os.environ.get("CHANGED")

@pytest.fixture
def spoilt_afterwards(amd_device):
    yield torch.ones(1, device=amd_device)
    assert not CHANGED, "in teardown"

def test_name_error(amd_device):
    CHANGED and undefined
    assert torch.ones(1, device=amd_device).neg().item() == -1
def test_other_assertion(amd_device):
    assert not CHANGED
    assert torch.ones(1, device=amd_device).neg().item() == -1
def test_listed(amd_device):
    assert torch.ones(1, device=amd_device).neg().item() == -1
@pytest.mark.xfail(bool(CHANGED), reason="later")
def test_xfail(amd_device):
    assert torch.ones(1, device=amd_device).item() == 1 and not CHANGED
def test_plain_function():
    x = torch.ones(1, device=pytest_amdgpu.open_amd().device)
    CHANGED and x.cos()
def test_teardown(spoilt_afterwards):
    spoilt_afterwards.cpu()
"""


def test_another_failure_an_xfail_a_teardown_and_a_plain_functions_fallback_are_regressions(
    pytester, run_pytest, read_matrix, monkeypatch
):
    pytester.makepyfile(test_mine=CHANGING)
    faults = "spoil@neg; fall_back@cos"
    assert run_pytest(*GATED, UPDATE, faults=faults).ret == 0
    monkeypatch.setenv("CHANGED", "1")
    regressions = [
        "  models/test_mine.py::test_name_error/any/test: error, where base.json has mismatch",
        "  models/test_mine.py::test_other_assertion/any/test: new mismatch (*`assert not CHANGED`*",
        "  models/test_mine.py::test_plain_function/any/test: new CPU fallback aten::cos*",
        "  models/test_mine.py::test_teardown/any/test: mismatch, where base.json has pass",
        "  models/test_mine.py::test_xfail/any/test: mismatch, where base.json has pass",
    ]
    result = run_pytest(*GATED, faults=faults)
    result.stdout.fnmatch_lines(["Baseline base.json: 5 regressions, 1 failure tolerated.", *regressions])
    assert "Improved" not in result.stdout.str()
    assert "in teardown" in read_matrix()["by_id"]["models/test_mine.py::test_teardown/any/test"]["detail"]

    as_version_1(pytester.path / "base.json")
    del regressions[1]
    run_pytest(*GATED, faults=faults).stdout.fnmatch_lines(["*: 4 regressions, 2 failures tolerated.", *regressions])


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="needs pytest 9")
def test_a_failed_subtest_reaches_the_matrix_and_the_baseline(pytester, run_pytest, read_matrix):
    pytester.makepyfile(
        """
        import pytest, torch, unittest

        def test(amd_device, subtests):
            for op in (torch.neg, torch.abs):
                with subtests.test(op.__name__):
                    assert op(torch.ones(1, device=amd_device)).item() == op(torch.ones(1)).item()

        @pytest.mark.amd_requires()
        class Test(unittest.TestCase):
            def test(self):
                import pytest_amdgpu
                x = torch.ones(1, device=pytest_amdgpu.open_amd().device)
                for op in (torch.neg, torch.abs):
                    with self.subTest(op.__name__):
                        self.assertEqual(op(x).item(), op(x.cpu()).item())
        """
    )
    assert run_pytest("--amd-backend=sim", faults="spoil@neg").ret == 1
    assert [cell["status"] for cell in read_matrix()["cells"]] == ["mismatch", "mismatch"]
    assert run_pytest(*GATED, UPDATE, faults="spoil@neg").ret == 0
    run_pytest(*GATED, faults="spoil@neg,abs").stdout.fnmatch_lines(["Baseline base.json: 2 regressions*"])


def test_a_module_may_not_start_to_skip_under_a_marker_and_the_folder_does_not_matter(
    pytester, run_pytest, monkeypatch
):
    uses = "import pytest, torch\n{}\n@pytest.mark.amd_requires()\ndef test(amd): torch.ones(1, device=amd.device)"
    pytester.makepyfile(**{"tests/test_a": uses.format(""), "tests/test_b": uses.format("")})
    assert run_pytest(*GATED, UPDATE).ret == 0
    pytester.makepyfile(**{"tests/test_b": uses.format("pytest.importorskip('no_such_module')")})
    assert run_pytest(*GATED, "-m", "amd_requires").ret == 1

    monkeypatch.chdir("tests")
    result = run_pytest("--amd-backend=sim", "--amd-baseline=../base.json")
    assert (result.ret, "Stale" in result.stdout.str()) == (1, False)
    result.stdout.fnmatch_lines(["*test_b.py::test/any/test: not_applicable, where base.json has pass*"])
    assert run_pytest("--amd-backend=sim", "--amd-baseline=../base.json", UPDATE, "test_a.py").ret == 0
    entries = json.loads((pytester.path / "base.json").read_text())["cells"]
    assert list(entries) == [f"models/tests/test_{name}.py::test/any/test" for name in "ab"]


def test_a_cell_that_is_newer_than_the_baseline_gates_once_that_is_updated(pytester, run_pytest):
    pytester.makepyfile(
        later="""
        from pytest_amdgpu.results import coverage
        first = coverage.first_coverage() - coverage.Coverage(names=frozenset({"ops/neg"}))
        coverage.first_coverage = lambda: first
        """
    )
    ops = (*GATED, "--amd-suite=ops", "--amd-depth=quick", "--amd-dtypes=int64")
    assert run_pytest(*ops, "--amd-ops=abs", UPDATE).ret == 0
    assert run_pytest(*ops, "--amd-ops=neg", faults="spoil@neg").ret == 1, "it could have been listed"

    upgraded = ("-p", "later", *ops, "--amd-ops=abs,neg")
    result = run_pytest(*upgraded, faults="spoil@neg")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["New since the baseline was written*", "  ops/neg/int64/forward: mismatch"])
    assert run_pytest(*upgraded, UPDATE).ret == 0
    assert run_pytest(*upgraded, faults="spoil@neg").ret == 1


def test_a_test_that_an_old_baseline_never_saw_may_fall_back_but_not_fail(pytester, run_pytest):
    pytester.makefile(".json", base='{"format_version": 1, "kind": "baseline", "cells": {}}')
    pytester.makepyfile(
        """
        import torch
        def test_falls_back(): torch.ones(1, device="sim").cos()
        def test_fails(): assert torch.ones(1, device="sim").neg().item() == -1
        """
    )
    result = run_pytest(*GATED, faults="spoil@neg; fall_back@cos")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["New since*", "*test_falls_back/any/test: pass, with CPU fallback"])


def failing(name, *families):
    problems = [Problem(family, "", "mismatch", "Wrong values", 1, code="wrong_values") for family in families]
    return CellKey("ops", name, "float32", "forward").cell("mismatch", problems=problems)


def test_a_newer_family_gates_each_cell_once_that_cell_is_updated():
    now = Coverage(cases=frozenset({"later"}))
    old = Baseline(cells={failing(name).id: Entry("pass") for name in "ab"})

    def gate(baseline):
        return Gate("b", baseline.cells, newer=now - baseline.knows)

    assert not gate(old).regression(failing("a", "later"))
    assert gate(old).novelty(failing("a", "later")) == "mismatch in later"
    assert gate(old).regression(failing("a", "later", "layout"))
    partly = updated(old, Origin(), [CellKey("ops", "a", "float32", "forward").cell("pass")], now)
    assert gate(partly).regression(failing("a", "later"))
    assert not gate(partly).regression(failing("b", "later"))


def test_the_sample_of_version_2_opens_and_is_written_back_unchanged():
    baseline = read_baseline(SAMPLES / "baseline-v2.json")
    assert any(entry.problems for entry in baseline.cells.values())
    assert any(entry.predates for entry in baseline.cells.values())
    assert encode(baseline) == (SAMPLES / "baseline-v2.json").read_bytes()
