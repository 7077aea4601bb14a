import json
import os
import sys

import pytest


@pytest.fixture(autouse=True, scope="session")
def outside_ci():
    """The runs that tests start must print the same everywhere. In CI, pytest repeats each failure in its summary."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CI", "BUILD_NUMBER", "GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True, scope="module")
def sim_before_any_backward(request):
    """Autograd makes its threads at the first backward pass, and has none for a device that is registered later."""
    torch = vars(request.module).get("torch")
    if torch and torch.__version__ >= "2.10" and request.path.parent.name == "tests":
        from pytest_amdgpu.backends.sim import device

        device.install()


@pytest.fixture
def one_thread():
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    """Runs pytest in a process of its own, in an empty folder, perhaps with faults planted in `sim`."""

    def run(*args, faults=""):
        monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
        monkeypatch.setenv("COLUMNS", "300")
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        return pytester.runpytest_subprocess("-p", "no:cacheprovider", *args)

    return run


@pytest.fixture
def check(pytester, monkeypatch):
    def run(*args, source=None, faults="", backend="sim"):
        if source:
            pytester.makepyfile(train=source)
        monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        return pytester.run(sys.executable, "-m", "pytest_amdgpu", "check", f"--amd-backend={backend}", *args)

    return run


@pytest.fixture
def read_matrix(pytester):
    def read(folder="amd-report"):
        matrix = json.loads((pytester.path / folder / "matrix.json").read_text(encoding="utf-8"))
        matrix["by_id"] = {cell["id"]: cell for cell in matrix["cells"]}
        return matrix

    return read


@pytest.fixture(scope="session")
def require():
    """Skips when a rig is missing, except in CI, where that would hide everything that the rig tests."""

    def check(present, what):
        if not present:
            give_up = pytest.fail if os.environ.get("AMDGPU_REQUIRE_RIGS") == "1" else pytest.skip
            give_up(f"needs {what}; see tests/rigs/README.md")

    return check
