"""`fix`, `exec`, `apply_workarounds` and `--amd-workarounds`, as a user meets them."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.end_to_end

SAMPLE = Path(__file__).parent / "samples/workarounds-v1.json"
TRAIN = """
import torch
from torch import nn

open("log.txt", "a").write("started\\n")
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3), nn.Softplus()).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in (5, 5, 3):
    loss = model(torch.randn(batch, 6).to(device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"RESULT {loss.item():.4f}")
"""
GELU = "import torch\nprint('RESULT', torch.nn.functional.gelu(torch.zeros(2, device='cuda')).tolist())\n"


@pytest.fixture
def command(pytester, monkeypatch):
    def run(*args, faults=""):
        monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
        return pytester.run(sys.executable, "-m", "pytest_amdgpu", *args)

    return run


@pytest.fixture
def sample(pytester):
    shutil.copy(SAMPLE, pytester.path / "amd-workarounds.json")


def test_a_program_that_goes_wrong_raises_and_dies_gives_the_cpus_result(pytester, command, capsys):
    runpy.run_path(str(pytester.makepyfile(train=TRAIN)))
    expected = capsys.readouterr().out.strip()
    faults = "misread@mm if transposed; raise@gelu; abort@softplus_backward"
    fixed = command("fix", "--amd-backend=sim", "train.py", faults=faults)
    assert fixed.ret == 0
    fixed.stdout.fnmatch_lines(["*softplus_backward, the process died*put back, and it starts again.", "*ms a call*"])
    assert Path("log.txt").read_text().split() == ["started"] * 2  # the run that died has left nothing
    rules = json.loads(Path("amd-workarounds.json").read_text())["rules"]
    assert {rule["ops"][0] for rule in rules} == {"aten::mm", "aten::gelu", "aten::softplus_backward"}
    ran = command("exec", "train.py", faults=faults)
    assert (ran.ret, ran.outlines) == (0, [expected])


def test_with_no_right_route_it_says_so_and_exits_1(pytester, command):
    pytester.makepyfile(train="import torch\nprint(torch.ones(77, device='cuda').sin().sum())")
    result = command("fix", "--amd-backend=sim", "train.py", faults="spoil@sin; spoil@copy if size=77")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["NOT FIXED: aten::*", "*No workaround gives the right result*"])


def test_exec_reaches_child_processes_speaks_once_and_returns_the_programs_status(pytester, command, sample):
    pytester.makepyfile(
        child=GELU, train="import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'])\nexit(7)"
    )
    result = command("exec", "train.py", faults="raise@gelu")
    assert (result.ret, result.outlines) == (7, ["RESULT [0.0, 0.0]"])
    assert len([line for line in result.errlines if "aten::gelu" in line]) == 1


def test_one_line_does_the_same_without_pytest_and_names_other_versions(pytester, monkeypatch, sample):
    file = Path("amd-workarounds.json")
    file.write_text(re.sub(r'"torch": "[^"]*"', '"torch": "2.0.1"', file.read_text()))
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", "raise@gelu")
    source = f"import sys, pytest_amdgpu\npytest_amdgpu.apply_workarounds()\n{GELU}assert '_pytest' not in sys.modules"
    result = pytester.runpython(pytester.makepyfile(train=source))
    assert (result.ret, result.outlines) == (0, ["RESULT [0.0, 0.0]"])
    result.stderr.fnmatch_lines(["*verified elsewhere: torch was 2.0.1*"])


def test_another_backends_file_is_refused(pytester, command, sample):
    result = command("exec", "--amd-backend=cpu", pytester.makepyfile(train="print('ran')"))
    assert (result.ret, result.outlines) == (4, [])
    result.stderr.fnmatch_lines(["*amd-workarounds.json was made for the backend 'sim', and this is cpu*"])


def test_tests_get_them_only_if_asked_and_the_matrix_says_so(pytester, run_pytest, read_matrix, sample):
    pytester.makepyfile("import torch\ndef test_it(amd_device): torch.nn.functional.gelu(torch.ones(2).to(amd_device))")
    assert run_pytest("--amd-backend=sim", faults="raise@gelu").ret == 1
    result = run_pytest("--amd-backend=sim", "--amd-workarounds=amd-workarounds.json", faults="raise@gelu")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["Measured with workarounds*amd-workarounds.json*"])
    assert read_matrix()["run"]["options"]["--amd-workarounds"].startswith("amd-workarounds.json")
