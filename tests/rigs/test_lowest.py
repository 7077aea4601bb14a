"""The lowest version that we allow of each dependency, in the tox environment that installs them."""

import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

OPS = ("--amd-backend=cpu", "--amd-suite=ops", "--amd-depth=quick", "--amd-dtypes=float32", "--amd-ops=abs,mm")
MINE = """
import pytest, torch

@pytest.mark.xdist_group("gpu")
def test_model(amd): amd.assert_matches_cpu(torch.nn.Linear(2, 2), torch.ones(3, 2), backward=True)
def test_speed(amd): amd.benchmark(lambda: torch.ones(9, device=amd.device))
def test_leak(amd): amd.assert_no_leak(lambda: torch.ones(9, device=amd.device))
@pytest.mark.amd_isolate
def test_fails(amd_device): assert torch.ones(1, device=amd_device).item() == 2
"""


def test_the_lowest_of_each_is_installed(require):
    require(pytest.__version__ == "8.0.0", "the tox environment `directml`")
    for needed in map(Requirement, metadata.requires("pytest-amdgpu")):
        is_core = not needed.marker
        if is_core or needed.name in ("pytest-xdist", "torch", "torch-directml"):
            (lowest,) = needed.specifier
            if not Version(lowest.version).is_devrelease:
                assert Version(Version(metadata.version(needed.name)).public) == Version(lowest.version), needed.name


def test_a_gated_run_its_reports_and_the_commands_work(pytester, run_pytest, read_matrix):
    pytester.makepyfile(test_mine=MINE)
    gated = (*OPS, "test_mine.py", "--amd-baseline=base.json")
    run_pytest(*gated, "--amd-update-baseline", "--amd-report=first").assert_outcomes(passed=7, xfailed=1)
    result = run_pytest(*gated, "-n2", "--dist=loadgroup", "--html=page.html", "--junitxml=junit.xml")
    assert result.ret == 0
    assert read_matrix()["by_id"].keys() == read_matrix("first")["by_id"].keys()
    assert "matrix.html" in (pytester.path / "page.html").read_text(encoding="utf-8")
    for command in (
        ("diff", "first", "first"),
        ("report", "first", "--out", "site"),
        ("merge", "first", "--out", "merged.json"),
        ("lookup", "aten::mm"),
        ("schema",),
    ):
        assert pytester.run(sys.executable, "-m", "pytest_amdgpu", *command).ret == 0
