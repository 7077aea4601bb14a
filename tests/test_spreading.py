"""How many workers `pytest-amdgpu run` takes, and that none is blamed for what another did to the card."""

import sys
from dataclasses import replace

import pytest

from pytest_amdgpu.backends import kfd
from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.process.capacity import Host, workers_that_fit

pytestmark = pytest.mark.end_to_end

GB = 10**9
CARD = DeviceInfo(0, "Radeon", vendor="AMD", memory_bytes=24 * GB, bus="0000:03")
BIG_HOST = Host(64, 256 * GB)

SHARED_CARD = """
import os, pathlib, time
from pytest_amdgpu.backends.sim import kernels, open_device

RESETS, WAITING = pathlib.Path("resets"), pathlib.Path("waiting")
RESETS.touch()
opened_after = RESETS.read_text()

def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)

def kernel(op, args, kwargs, run):
    if op._opname == "cos" and not RESETS.read_text():  # so that it is surely running when the reset comes
        WAITING.touch()
        wait_until(RESETS.read_text)
        if RESETS.read_text():
            pathlib.Path("struck").touch()
    if op._opname == "sin":
        wait_until(WAITING.exists)
        with RESETS.open("a") as file:
            file.write("x")
    if RESETS.read_text() != opened_after:
        %s
    return run(args, kwargs)

open_device()
kernels.hooks.append(kernel)
"""
MANY_CORES = """
from pytest_amdgpu.session import spreading
from pytest_amdgpu.process.capacity import Host
Host.here = lambda: Host(2, 1e11)
spreading._WORTH_A_WORKER = 0.01
"""
QUICK = ("--amd-depth=quick", "--amd-dtypes=fp32")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(kfd, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "platform", "linux")
    return tmp_path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("host", "cards", "free", "expected"),
    [
        (Host(8, 64 * GB), [CARD], None, (8, "cores")),
        (Host(8, 7 * GB), [CARD], None, (3, "host's memory")),
        (Host(8, GB), [CARD], None, (1, "host's memory")),
        (BIG_HOST, [CARD], 5 * GB, (3, "GPU's memory")),
        (BIG_HOST, [CARD], 0, (1, "GPU's memory")),
        (BIG_HOST, [CARD] * 2, 5 * GB, (6, "GPU's memory")),
        (BIG_HOST, [CARD], 190 * GB, (16, "limit")),
        (BIG_HOST, [replace(CARD, arch="gfx942")], 190 * GB, (16, "limit")),
        (BIG_HOST, [replace(CARD, arch="gfx1030")] * 2, None, (4, "hardware queues")),
        (BIG_HOST, [replace(CARD, memory_bytes=None)], None, (2, "GPU's memory")),
        (Host(16, 13 * GB), [replace(CARD, integrated=True)], None, (4, "host's memory")),
        (BIG_HOST, [replace(CARD, software=True, memory_bytes=GB)], None, (64, "cores")),
    ],
)
def test_the_scarcest_thing_sets_the_number_of_workers(root, host, cards, free, expected):
    count, reason = workers_that_fit(host, cards, free)
    assert (count, expected[1] in reason) == (expected[0], True)


@pytest.mark.parametrize(
    ("address", "vendor", "state", "bus", "count"),
    [
        ("0000:03:00.0", "0x1002", "enabled", "0000:03", 1),
        ("0000:03:00.0", "0x1002", "disabled", "0000:03", 16),
        ("0000:c5:00.0", "0x1002", "enabled", "0000:03", 16),  # the monitor is on the processor's graphics
        ("0000:c5:00.0", "0x1002", "enabled", "", 1),
        ("0000:c5:00.0", "0x1a03", "enabled", "", 16),  # a server's console
    ],
)
def test_a_card_that_drives_a_display_gets_one_worker(root, address, vendor, state, bus, count):
    write(root / "sys/devices" / address / "vendor", vendor)
    write(root / "sys/class/drm/card1-DP-2/enabled", state)
    (root / "sys/class/drm/card1").mkdir()
    (root / "sys/class/drm/card1/device").symlink_to(root / "sys/devices" / address)
    assert workers_that_fit(BIG_HOST, [replace(CARD, bus=bus)], 100 * GB)[0] == count


def test_under_wsl_any_card_may_drive_a_display(root):
    write(root / "dev/dxg", "")
    assert workers_that_fit(BIG_HOST, [CARD], None) == (1, "care for a GPU that may drive a display")


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": 1000},
        {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 1000},
    ],
)
def test_a_containers_limits_count(root, files):
    write(root / "sys/fs/cgroup/memory.max", "max")
    assert Host.here().free_bytes > 1000
    for name, text in files.items():
        write(root / "sys/fs/cgroup" / name, text)
    assert Host.here() == Host(1, 1000)


@pytest.mark.parametrize(
    ("entry", "folder", "limit", "usage", "cache"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_only_what_is_left_of_a_nested_cgroups_memory_counts(root, entry, folder, limit, usage, cache):
    write(root / "proc/self/cgroup", entry)
    for name, text in {limit: 1000, usage: 900, "memory.stat": f"anon 600\n{cache} 300"}.items():
        write(root / "sys/fs/cgroup" / folder / name, text)
    assert Host.here().free_bytes == 400


@pytest.fixture
def run(pytester, monkeypatch):
    def run(*options):
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        pytester.makepyfile(many_cores=MANY_CORES)
        return pytester.run(sys.executable, "-m", "pytest_amdgpu", "run", "-p", "many_cores", *QUICK, *options)

    return run


def test_run_spreads_by_itself_and_times_into_the_same_matrix(run, read_matrix):
    result = run("--amd-backend=sim", "--amd-suite=ops,throughput", "--amd-ops=add,mul,matmul")
    result.stdout.fnmatch_lines(["2 workers, set by the host's cores*", "*created: 2/2 workers*"])
    matrix = read_matrix()
    assert (result.ret, matrix["complete"]) == (0, True)
    assert {(cell["suite"], cell["status"]) for cell in matrix["cells"]} == {("ops", "pass"), ("throughput", "pass")}


def test_n0_turns_spreading_off(run):
    result = run("--amd-backend=sim", "--amd-suite=ops", "--amd-ops=add,mul", "-n0")
    assert (result.ret, "worker" in result.stdout.str()) == (0, False)


def test_a_reset_that_strikes_two_workers_is_repeated_by_neither(pytester, run, read_matrix):
    reset = 'os.write(2, b"HW Exception by GPU node-1 reason :GPU Hang"); os.abort()'
    pytester.makepyfile(shared_card=SHARED_CARD % reset)
    result = run("--amd-backend=shared_card:sim", "--amd-suite=ops", "--amd-ops=sin,cos", "-k", "forward", "-n2")
    assert (result.ret, (pytester.path / "resets").read_text()) == (1, "x")
    assert [problem["code"] for cell in read_matrix()["cells"] for problem in cell["problems"]] == [
        "shared_gpu_reset"
    ] * 2


@pytest.mark.parametrize(
    ("reset", "status"),
    [
        ("os.abort()", "crash"),
        ('raise RuntimeError("HIP error: unspecified launch failure")', "error"),
    ],
    ids=["abort", "lost"],
)
def test_other_trouble_is_charged_only_to_the_cell_that_caused_it(pytester, run, read_matrix, reset, status):
    pytester.makepyfile(shared_card=SHARED_CARD % reset)
    run("--amd-backend=shared_card:sim", "--amd-suite=ops", "--amd-ops=sin,cos", "-k", "forward", "-n2")
    found = {cell["name"]: (cell["status"], cell.get("flaky", False)) for cell in read_matrix()["cells"]}
    assert found == {"sin": (status, False), "cos": ("pass", False)}
    assert (pytester.path / "struck").exists()
