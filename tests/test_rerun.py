"""The next step is one command: --amd-rerun, --lf and the help."""

import json
import re
import shlex
import sys

import pytest

from pytest_amdgpu.cli import main
from pytest_amdgpu.results.storage import encode
from tests.browser.pages import cell, matrix_of

pytestmark = pytest.mark.end_to_end

SUITE = ("--amd-backend=sim", "--amd-suite=ops", "--amd-dtypes=int64", "--amd-depth=quick", "--amd-ops=abs,neg,sign")
ABS, NEG, SIGN = (f"ops/{name}/int64/forward" for name in ("abs", "neg", "sign"))


@pytest.fixture
def run(pytester, monkeypatch):
    def command(*arguments, faults=""):
        monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        return pytester.run(sys.executable, "-m", "pytest_amdgpu", "run", *arguments)

    return command


def statuses(matrix):
    return [cell["status"] for cell in matrix["cells"]]


def test_findings_cells_and_the_last_failed_are_measured_again_in_place(run, read_matrix, pytester):
    first = run(*SUITE, faults="spoil@abs; spoil@neg")
    first.stdout.fnmatch_lines(["The device passes 1 of 3 tests. 2 bugs*", "*abs: wrong values [[]abs-wrong, *"])
    started = read_matrix()["run"]["started"]

    run("--amd-rerun=abs-wrong", faults="spoil@neg").assert_outcomes(passed=1)
    assert statuses(read_matrix()) == ["pass", "mismatch", "pass"]
    assert [path.name for path in pytester.path.glob("amd-report/repro/*")] == ["ops-neg-int64-forward.py"]

    run(*SUITE, "--lf", "-n1", faults="spoil@neg").assert_outcomes(failed=1)
    matrix = read_matrix()
    assert (matrix["complete"], matrix["run"]["started"], len(matrix["cells"])) == (True, started, 3)
    assert not (pytester.path / "amd-report/earlier").exists()
    assert not (pytester.path / ".pytest_cache").exists()

    # What a failure prints works on a machine with no report, too.
    [printed] = re.findall(rf"To repeat it: pytest-amdgpu run (.*{NEG})", first.stdout.str())
    run(*shlex.split(printed), "--amd-report=elsewhere", faults="spoil@neg").assert_outcomes(failed=1)
    assert list(read_matrix("elsewhere")["by_id"]) == [NEG]

    saved = pytester.path / "amd-report/matrix.json"
    saved.write_text(
        json.dumps(json.loads(saved.read_text()) | {"environment": matrix["environment"] | {"torch": "1.0"}})
    )
    before = saved.read_bytes()
    refused = run("--amd-rerun=failed", faults="spoil@neg")
    refused.stderr.fnmatch_lines(["*--amd-rerun: the environment has changed*torch was 1.0, and is now*"])
    assert (refused.ret, saved.read_bytes()) == (4, before)


def test_ones_own_test_is_rerun_by_the_command_that_it_prints(pytester, run_pytest, read_matrix):
    source = "import torch\ndef test_a(amd_device): assert torch.ones(1, device=amd_device).neg().item() == -1\n"
    pytester.makepyfile(test_mine=source + "def test_b(amd_device): torch.ones(1, device=amd_device)")
    [printed] = re.findall(
        r"To repeat it: pytest (.*)", run_pytest("--amd-backend=sim", faults="zeros@neg").stdout.str()
    )
    run_pytest(*shlex.split(printed), faults="zeros@sin").assert_outcomes(passed=1, deselected=1)
    assert statuses(read_matrix()) == ["pass", "pass"]


@pytest.mark.parametrize(
    ("report", "given", "message"),
    [
        ({}, "abs-wrnog", "*unknown test or finding 'abs-wrnog'. Did you mean 'abs-wrong'*"),
        ({"status": "pass"}, "failed", "*no test failed*"),
        ({"backend": "evil:cpu"}, "failed", "*add --amd-backend=evil:cpu*"),
        (None, "failed", "*there is no report in*"),
    ],
)
def test_what_cannot_be_rerun_is_refused(pytester, report, given, message):
    if report is not None:
        one = cell(ABS, report.get("status", "mismatch"), aten_ops=["aten::abs"])
        pytester.mkdir("amd-report").joinpath("matrix.json").write_bytes(
            encode(matrix_of(one, backend=report.get("backend", "sim")))
        )
    result = pytester.runpytest_inprocess(f"--amd-rerun={given}")
    result.stderr.fnmatch_lines([message])
    assert result.ret == 4


def test_the_help_fits_a_screen_or_two(capsys):
    assert main(["run", "--help"]) == 0
    text = capsys.readouterr().out
    assert len(text.splitlines()) < 60
    assert all(flag in text for flag in ("--amd-backend", "--amd-rerun", "--lf"))
