"""Runs that are spread over processes, hosts, GPUs and shards."""

import json
import re
import subprocess
import sys

import execnet.script.socketserver
import pytest

from pytest_amdgpu.cli import main

pytestmark = pytest.mark.end_to_end

RUN = ("--amd-backend=sim", "--amd-suite=ops", "--amd-depth=quick", "--amd-dtypes=fp32", "--amd-ops=sin,cos,neg")
FAULTS = "scale=1.01@sin; fall_back@neg"
CARDS = """
from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.backends.protocol import DeviceInfo

class Cards(Cpu):
    def describe(self):
        return [DeviceInfo(index, name, "simulated") for index, name in enumerate(["Big", "Small", "Big"])]

    def open(self, index):
        import torch
        return torch.device("cpu", index)
"""


@pytest.fixture
def host(tmp_path_factory, monkeypatch):
    """Starts an xdist socket worker on loopback, in a folder of its own, and gives its --tx option."""
    servers = []

    def start(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            command = [sys.executable, "-u", execnet.script.socketserver.__file__, "127.0.0.1:0"]
            folder = tmp_path_factory.mktemp("host")
            servers.append(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True))
        port = next(found[1] for line in servers[-1].stdout if (found := re.search(r"127.0.0.1', (\d+)", line)))
        return f"--tx=socket=127.0.0.1:{port}"

    yield start
    for server in servers:
        server.kill()
        server.communicate()


def test_one_process_xdist_other_hosts_and_shards_give_the_same_cells(pytester, run_pytest, read_matrix, host):
    assert run_pytest(*RUN, "--amd-update-baseline", faults=FAULTS).ret == 0
    whole = read_matrix()
    assert {cell["status"] for cell in whole["cells"]} == {"pass", "mismatch"}
    gated = (*RUN, "--amd-baseline=amd-baseline.json")

    assert run_pytest(*gated, "-n2", "--amd-report=local", faults=FAULTS).ret == 0
    hosts = [host(PYTEST_AMDGPU_SIM_FAULTS=FAULTS) for _ in range(2)]
    assert run_pytest(*gated, "--dist=load", *hosts, "--amd-report=remote").ret == 0
    for number in (1, 2, 3):
        assert run_pytest(*gated, f"--amd-shard={number}/3", f"--amd-report=shard{number}", faults=FAULTS).ret == 0
    assert main(["merge", "shard3", "shard1", "--out", "merged/matrix.json"]) == 4
    assert main(["merge", "shard*", "--out", "merged/matrix.json"]) == 0
    for folder in ("local", "remote", "merged"):
        matrix = read_matrix(folder)
        assert (matrix["complete"], matrix["environment"]) == (True, whole["environment"])
        assert matrix["cells"] == whole["cells"]


@pytest.mark.parametrize(
    ("faults", "message"), [("raise@copy", "*on worker gw?: * is unusable*"), ("spoil@tan", "*another environment*")]
)
def test_a_host_with_no_device_or_another_one_stops_the_run(run_pytest, host, faults, message):
    result = run_pytest(*RUN, "--dist=load", "--tx=popen", host(PYTEST_AMDGPU_SIM_FAULTS=faults))
    assert result.ret == 4
    result.stdout.fnmatch_lines([f"ERROR: {message}"])


def test_workers_spread_over_identical_gpus_and_keep_theirs_after_a_restart(pytester, run_pytest):
    pytester.makepyfile(
        cards=CARDS,
        test_where="""
        import json, os, pytest

        @pytest.mark.parametrize("number", range(8))
        def test(amd_device, worker_id, number):
            with open("where", "a") as log:
                print(json.dumps([worker_id, amd_device.index]), file=log)
            if worker_id == "gw1":
                os._exit(1)
            while "gw2" not in open("where").read():
                __import__("time").sleep(0.1)
        """,
    )
    metadata = pytester.mkdir("cards-1.dist-info")
    (metadata / "METADATA").write_text("Name: cards\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[pytest_amdgpu.backends]\ncards = cards:Cards\n")
    run_pytest("--amd-backend=cards", "-n2").assert_outcomes(passed=7, failed=1)
    used = {tuple(json.loads(line)) for line in (pytester.path / "where").read_text().splitlines()}
    assert used == {("gw0", 0), ("gw1", 2), ("gw2", 2)}
