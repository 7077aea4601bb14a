import importlib.util
import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

WINE = Path(__file__).parent / "wine/wine.sh"
RIG = Path(os.environ.get("WINE_RIG", "/var/tmp/pytest-amdgpu-wine"))


@pytest.fixture(scope="session")
def null_adapter_libraries(require, tmp_path_factory):
    require(importlib.util.find_spec("torch_directml"), "torch-directml")
    require(shutil.which("gcc") and Path("/usr/include/directx").exists(), "gcc and directx-headers-dev")
    folder = tmp_path_factory.mktemp("null")
    subprocess.run([Path(__file__).parent / "null_adapter/build.sh", folder], check=True)
    return folder


class Windows:
    """A folder on drive Z:, in which Python runs with this checkout's package installed."""

    def __init__(self, name, site):
        self.name, self.site = name, site
        self.path = RIG / "root/job" / name
        self.path.mkdir()

    def python(self, *args, **variables):
        clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
        environment = {**clean, "PYTHONPATH": rf"Z:\job\{self.site};Z:\job\{self.name}", **variables}
        command = [WINE, "python", RIG, *args]
        done = subprocess.run(command, env=environment, input=b"", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = done.stdout.decode("gbk" if "WINE_RIG_LOCALE" in variables else "cp1252", errors="replace")
        print(output)
        return done.returncode, output

    def pytest(self, *args, report="report", **variables):
        fixed = ("-p", "no:cacheprovider", f"--rootdir={self.name}", f"--amd-report={self.name}/{report}")
        return self.python("-m", "pytest", *fixed, *args, **variables)

    def cells(self, report="report"):
        matrix = json.loads((self.path / report / "matrix.json").read_text(encoding="utf-8"))
        assert (matrix["complete"], matrix["evidence"], matrix["environment"]["os"]) == (True, "software", "Windows")
        return {cell["id"].removeprefix("ops/"): cell for cell in matrix["cells"]}


@pytest.fixture(scope="session")
def site(require, tmp_path_factory):
    require((RIG / "root/stamps/compiled").exists(), f"the Wine rig in {RIG}")
    checkout, copy = Path(__file__).parents[2], tmp_path_factory.mktemp("source") / "copy"
    shutil.copytree(checkout, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    folder = RIG / "root/job" / f"site-{uuid.uuid4().hex}"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, copy], check=True)
    yield folder.name
    shutil.rmtree(folder)


@pytest.fixture
def windows(site):
    machine = Windows(f"test-{uuid.uuid4().hex}", site)
    yield machine
    shutil.rmtree(machine.path)
