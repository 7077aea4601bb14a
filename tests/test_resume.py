"""Nothing is lost when a run is killed, or when its folder is in use or can't be written."""

import errno
import json
import os
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest

from pytest_amdgpu.base import files
from pytest_amdgpu.process.running_case import RunningCase
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.session import journal

pytestmark = pytest.mark.end_to_end

RUN = ("--amd-backend=sim", "--amd-suite=ops", "--amd-depth=quick", "--amd-dtypes=int64", "--amd-ops=abs,flip,neg,tril")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_run_is_finished_without_walking_into_the_case_that_hung(pytester, run_pytest, read_matrix):
    environment = {**os.environ, "PYTEST_AMDGPU_SIM_FAULTS": "spoil@abs; hang@neg"}
    first = subprocess.Popen([sys.executable, "-m", "pytest", *RUN], env=environment, stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: any(b'"stalled":true' in path.read_bytes() for path in pytester.path.glob("*/.running-*")))
        second = run_pytest(*RUN)
        assert (second.ret, "another run is writing to" in second.stderr.str()) == (4, True)
        workers = psutil.Process(first.pid).children(recursive=True)
    finally:
        first.kill()
        first.wait()
    wait_until(lambda: all(map(is_gone, workers)))

    changed = run_pytest(*RUN, "--amd-resume", "--amd-depth=standard")
    assert changed.ret == 4
    changed.stderr.fnmatch_lines(["*device_name was Simulated device with planted faults*--amd-depth was quick*"])
    result = run_pytest(*RUN, "--amd-resume", faults="abort@abs,neg,flip")
    result.assert_outcomes(passed=2, failed=2)
    matrix = read_matrix()
    assert (matrix["complete"], [c["status"] for c in matrix["cells"]]) == (
        True,
        ["mismatch", "pass", "timeout", "pass"],
    )
    assert sorted(path.name for path in (pytester.path / "amd-report").iterdir()) == [
        "matrix.html",
        "matrix.json",
        "repro",
    ]


def cut_off_in(folder, cell_id, case):
    """Starts a run that resumes what is there, and abandons it in a case. Returns what it was told to keep."""
    log, trail = journal.Journal(folder), RunningCase()
    kept = log.resume()
    log.write(journal.Running(cell_id))
    trail.follow(folder, cell_id)
    trail.mark(case)
    trail.close()
    log._file.close()
    return kept


def test_a_cell_is_blamed_for_a_reboot_or_for_two_deaths_in_one_case(tmp_path, monkeypatch):
    first, second = "ops/a/bool/forward", "ops/b/bool/forward"
    cut_off_in(tmp_path, first, "case 1")
    assert cut_off_in(tmp_path, first, "case 2") == {}
    assert cut_off_in(tmp_path, first, "case 2") == {}
    assert "cut off twice during case 2" in cut_off_in(tmp_path, second, "case 1")[first].detail
    monkeypatch.setattr(journal, "_boot", lambda: "another")
    kept = journal.Journal(tmp_path).resume()
    assert (kept[first].status, kept[second].status) == ("crash", "crash")
    assert "The machine froze" in kept[second].detail


def test_a_journal_cut_at_any_byte_gives_only_whole_results(tmp_path):
    cells = [CellKey("ops", name, "bool", "forward").cell("pass") for name in "ab"]
    log = journal.Journal(tmp_path)
    for cell in cells:
        log.write(journal.Running(cell.id))
        log.write(journal.Ran(cell.id, cell))
    log.close(saved=None)
    whole, seen = log.path.read_bytes(), set()
    for length in range(len(whole) + 1):
        log.path.write_bytes(whole[:length] + bytes(length % 3))
        kept = list(journal.Journal(tmp_path).resume().values())
        assert kept == cells[: len(kept)]
        seen.add(len(kept))
    assert seen == {0, 1, 2}


def test_a_full_disk_leaves_the_last_report_whole(pytester, run_pytest):
    pytester.makepyfile("import torch\ndef test(amd_device): torch.ones(1, device=amd_device)")
    assert run_pytest("--amd-backend=cpu").ret == 0
    before = {path.name: path.read_bytes() for path in (pytester.path / "amd-report").iterdir()}
    pytester.makeconftest("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))")
    result = run_pytest("--amd-backend=cpu")
    assert result.ret == 4
    [message] = [line for line in result.outlines if line.startswith("ERROR: cannot write the report")]
    rescued = message.rpartition("safe in ")[2].removesuffix(".")
    with open(rescued) as file:
        assert json.load(file)["complete"]
    os.remove(rescued)
    assert before.items() <= {path.name: path.read_bytes() for path in (pytester.path / "amd-report").iterdir()}.items()


def test_files_are_replaced_together_or_not_at_all(tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    files.write_together({first: b"old", second: b"old"})
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=[None, OSError(errno.ENOSPC, "full")]))
    with pytest.raises(OSError, match="full"):
        files.write_together({first: b"new", second: b"new"})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old", b"old"]
