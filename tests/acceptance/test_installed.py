"""The package as users get it: installed, and run from a folder that is not the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def git(folder, *args):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    return subprocess.run(["git", *identity, *args], cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_passes_on_the_simulated_device(tmp_path, source):
    copy, environment, elsewhere = tmp_path / "copy", tmp_path / "venv", tmp_path / "else where"
    for name in git(CHECKOUT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (CHECKOUT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name, follow_symlinks=False)
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", copy], check=True)
        [requirement] = copy.glob("dist/*.whl")
    else:
        for args in (["init"], ["add", "."], ["commit", "-m", "copy"]):
            git(copy, *args)
        requirement = f"git+{copy.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    python = environment / "bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", requirement], check=True)
    shutil.rmtree(copy)
    # torch is borrowed, from behind the new environment's own packages, to save installing gigabytes again.
    [site] = environment.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    elsewhere.mkdir()
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}

    command = [environment / "bin/pytest", "--amd-backend=sim", "--amd-suite=ops", "--amd-depth=quick", "-q"]
    is_whole = source == "wheel"  # pip builds the same wheel from a git URL
    command += [] if is_whole else ["--amd-ops=nn.functional.conv*,add"]
    subprocess.run(command, cwd=elsewhere, env=clean, check=True)

    matrix = json.loads((elsewhere / "amd-report/matrix.json").read_text())
    assert matrix["complete"]
    assert matrix["uncatalogued_ops"] == []
    assert len({cell["name"] for cell in matrix["cells"] if cell["status"] == "pass"}) >= (660 if is_whole else 7)
    assert {cell["status"] for cell in matrix["cells"]} <= {"pass", "unsupported", "not_applicable"}
    assert (elsewhere / "amd-report/matrix.html").stat().st_size > 50_000
