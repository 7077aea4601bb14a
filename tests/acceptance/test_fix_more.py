"""The slower ways to use `fix`: on a matrix, on a fallback, and with `check` afterwards."""

import json
import sys
from pathlib import Path

import pytest


@pytest.fixture
def command(pytester, monkeypatch):
    def run(*args, faults):
        monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        return pytester.run(sys.executable, "-m", "pytest_amdgpu", *args)

    return run


def test_a_matrix_gets_workarounds_and_its_findings_the_verified_route(command):
    faults = "spoil@softplus; abort@erf"
    run = ("run", "--amd-backend=sim", "--amd-suite=ops", "--amd-ops=erf,nn.functional.softplus", "--amd-depth=quick")
    assert command(*run, "--amd-dtypes=float32", faults=faults).ret == 1
    assert command("fix", "amd-report/matrix.json", faults=faults).ret == 0
    command("findings", "amd-report", faults="").stdout.fnmatch_lines(["*aten::softplus: *verified*"])
    assert command(*run, "--amd-dtypes=float32", "--amd-workarounds=amd-workarounds.json", faults=faults).ret == 0


def test_a_slow_fallback_goes_and_so_does_its_rule_once_the_device_is_mended(pytester, command):
    pytester.makepyfile(
        train="import torch\nx = torch.ones(9, device='cuda')\nprint(x.lerp_(x * 3, 0.25).sum().item())"
    )
    faults, check = "fall_back@lerp; stall=0.05@lerp", ("check", "--amd-backend=sim", "--amd-no-cpu-fallback")
    assert command("fix", "--amd-backend=sim", "train.py", faults=faults).ret == 0
    assert command(*check, "train.py", faults=faults).ret == 1
    assert command(*check, "--amd-workarounds=amd-workarounds.json", "train.py", faults=faults).ret == 0
    command("fix", "train.py", faults="").stdout.fnmatch_lines(["Dropped the rule for aten::lerp_*"])
    assert not json.loads(Path("amd-workarounds.json").read_text())["rules"]
