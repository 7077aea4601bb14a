"""A MODULE:DEVICE backend that is not installed, but lies in the user's project."""

import subprocess
import sys

import pytest
import torch  # noqa: F401  (pytester forgets what a test imports, and torch can't be imported twice)

from pytest_amdgpu.backends.module import ModuleDevice

MODULE = "from pytest_amdgpu.backends.sim import open_device\nopen_device()"


def test_the_script_finds_a_module_in_the_current_folder(pytester, run_pytest):
    pytester.makepyfile(my_device=MODULE)
    options = ("--amd-suite=ops", "--amd-ops=exp", "--amd-dtypes=float32", "--amd-depth=quick")
    assert run_pytest("--amd-backend=my_device:sim", *options, faults="scale=1.1@exp").ret == 1
    script = pytester.path / "amd-report/repro/ops-exp-float32-forward.py"
    assert pytester.path.name not in script.read_text("utf-8")
    # pytester would put the current folder on PYTHONPATH.
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert "AssertionError: at [" in result.stderr


@pytest.mark.parametrize(
    ("file", "folder", "lines"),
    [
        ("src/in_src/__init__.py", "src", ["import sys", "sys.path.insert(0, 'src')", "import in_src"]),
        (".venv/site-packages/installed.py", ".venv/site-packages", ["import installed"]),
    ],
)
def test_only_the_projects_own_folders_are_named(pytester, file, folder, lines):
    (pytester.path / file).parent.mkdir(parents=True)
    (pytester.path / file).touch()
    pytester.syspathinsert(pytester.path / folder)
    backend = ModuleDevice(lines[-1].removeprefix("import "), "cpu")
    backend.describe()
    assert backend.source()[0] == lines
