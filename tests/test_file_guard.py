"""The guardian and its undo log, on programs that need no torch. The Wine rig runs this file too."""

import contextlib
import errno
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest

from pytest_amdgpu.process import lifetime
from pytest_amdgpu.process.launching import python_command
from pytest_amdgpu.program import entry, guardian
from pytest_amdgpu.program.files import undo_log

RANDOM_OPERATIONS = Path(__file__).parent / "programs/random_file_operations.py"
WAYS = {"system calls": True, "audit events": False} if sys.platform == "linux" else {"audit events": False}
THEN_WAIT = "\nprint('now', flush=True); __import__('time').sleep(600)"
both_ways = pytest.mark.parametrize("holds_system_calls", WAYS.values(), ids=WAYS)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hold system calls")


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def guarded(project, tmp_path):
    """Runs Python with these arguments, and stops it when it prints `now`."""

    def run(*arguments, holds_system_calls=True, when_ready=lambda process: (tmp_path / entry.STOP).touch()):
        variables = entry.variables_for(tmp_path, [], "")
        launch = guardian.Launch([sys.executable, *arguments], variables, "report", holds_system_calls)
        (tmp_path / guardian.LAUNCH).write_bytes(msgspec.json.encode(launch))
        process = subprocess.Popen(python_command(guardian.__name__, str(tmp_path)), stdout=subprocess.PIPE)
        with process.stdout:
            for line in process.stdout:
                print(line)
                if line.strip() == b"now":
                    when_ready(process)
        result = tmp_path / guardian.EXIT
        return msgspec.json.decode(result.read_bytes(), type=guardian.Exit) if result.exists() else None

    tmp_path = tmp_path / "run"
    tmp_path.mkdir()
    return run


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if "report" not in path.relative_to(folder).parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None for path in paths}


def plant_trees(folder, seed):
    dice = random.Random(seed)
    for number in range(25):
        (folder / f"tree{number}/out/deep").mkdir(parents=True)
        for name in dice.sample(["a.pt", "b.log", "c d.csv", "é.bin", "out/a.pt", "out/deep/e"], 5):
            (folder / f"tree{number}" / name).write_bytes(dice.randbytes(50))
    (folder / "for_child").write_text("old")
    return contents(folder)


SEEDS = [2, 9, 20]


@both_ways
@pytest.mark.parametrize("seed", SEEDS)
def test_a_stop_at_a_random_point_leaves_the_earlier_files_byte_for_byte(project, guarded, seed, holds_system_calls):
    before = plant_trees(project, seed)
    end = guarded(str(RANDOM_OPERATIONS), str(seed), "stop", holds_system_calls=holds_system_calls)
    after = contents(project)
    assert {name: after.get(name, "missing") for name in before} == before
    assert (end.status, end.refusal, end.files.not_restored) == (None, "", [])
    assert len(end.files.restored) > 20


@both_ways
@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_that_ends_has_pythons_effects_and_no_original_is_lost(
    project, guarded, tmp_path, seed, holds_system_calls
):
    before, twin = plant_trees(project, seed), tmp_path / "twin"
    plant_trees(twin, seed)
    subprocess.run([sys.executable, RANDOM_OPERATIONS, str(seed), "finish"], cwd=twin, check=True)
    end = guarded(str(RANDOM_OPERATIONS), str(seed), "finish", holds_system_calls=holds_system_calls)
    assert (end.status, contents(project)) == (0, contents(twin))
    anywhere = [path.read_bytes() for path in project.rglob("*") if path.is_file()]
    assert [name for name, data in before.items() if data and not any(x.startswith(data) for x in anywhere)] == []
    assert (project / end.files.folder / "originals/for_child").read_text() == "old"


@both_ways
def test_native_writers_and_commands_are_undone(project, guarded, holds_system_calls):
    for name in ("array.npy", "raw.bin", "by_shell.txt"):
        (project / name).write_text("old")
    with contextlib.closing(sqlite3.connect("runs.db")) as database:
        database.execute("create table runs (loss)")
    before = contents(project)
    source = """
import numpy, os, sqlite3
numpy.save("array", numpy.ones(3)); numpy.ones(3).tofile("raw.bin")
sqlite3.connect("runs.db").execute("drop table runs")
os.system("echo new> by_shell.txt")
open("fresh.txt", "w").close()"""
    end = guarded("-c", source + THEN_WAIT, holds_system_calls=holds_system_calls)
    assert contents(project) == before | {"fresh.txt": b""}
    assert (sorted(end.files.restored), end.files.new) == (sorted(before), ["fresh.txt"])
    assert (project / end.files.folder / "written/by_shell.txt").read_text().strip() == "new"


@linux_only
def test_a_shell_script_and_links_are_undone(project, guarded):
    (project / "runs").mkdir()
    (project / "runs/9.pt").write_text("nine")
    (project / "latest.pt").symlink_to("runs/9.pt")
    (project / "tidy.sh").write_text("echo x > latest.pt; ln -sfn nowhere latest.pt; cd runs; rm -rf ../runs")
    before = contents(project)
    guarded("-c", "import subprocess; subprocess.run(['/bin/sh', 'tidy.sh'], env={})" + THEN_WAIT)
    assert (contents(project), os.readlink("latest.pt")) == (before, "runs/9.pt")


def test_if_the_guardian_itself_is_killed_the_originals_can_be_had(project, guarded):
    (project / "best.pt").write_text("epoch 199")
    guarded("-c", "open('best.pt', 'w').close()" + THEN_WAIT, when_ready=lambda process: process.kill())
    assert [path.read_text() for path in project.glob("report/*/originals/best.pt.original")] == ["epoch 199"]


@both_ways
def test_an_original_that_cannot_be_kept_stops_the_program_before_the_write(project, guarded, holds_system_calls):
    (project / "best.pt").write_text("epoch 199")
    (project / "report").write_text("a file, where the folder should go")
    end = guarded("-c", "open('best.pt', 'w'); open('later', 'w')", holds_system_calls=holds_system_calls)
    assert (contents(project), end.status) == ({"best.pt": b"epoch 199"}, None)
    assert "the original of best.pt could not be kept" in end.refusal


def test_a_program_may_not_delete_its_originals(project, guarded):
    (project / "best.pt").write_text("epoch 199")
    end = guarded("-c", "import os, shutil; os.remove('best.pt'); shutil.rmtree('report')")
    assert ((project / "best.pt").read_text(), "--amd-report" in end.refusal) == ("epoch 199", True)


@linux_only
def test_what_a_finished_program_leaves_running_goes_on_writing(project, guarded):
    end = guarded("-c", "import subprocess; subprocess.Popen('sleep 2; echo late; echo done > late', shell=True)")
    assert (end.status, end.left_running > 0) == (0, True)
    deadline = time.monotonic() + 60
    while contents(project).get("late") != b"done\n" and time.monotonic() < deadline:
        time.sleep(0.05)
    assert contents(project) == {"late": b"done\n"}


def test_a_stop_ends_every_descendant_and_frees_shared_memory(project, guarded):
    (project / "sleeper.py").write_text("""
import subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
with open("pids", "a") as file:
    print(child.pid, file=file)""")
    source = """
import subprocess, sys
from multiprocessing import shared_memory
exec(open("sleeper.py").read())
subprocess.run([sys.executable, "sleeper.py"])  # which leaves an orphan
memory = shared_memory.SharedMemory(create=True, size=4096)
open("memory", "w").write(memory.name)"""
    guarded("-c", source + THEN_WAIT)
    assert [lifetime.is_running(int(pid)) for pid in Path("pids").read_text().split()] == [False, False]
    assert not Path("/dev/shm", Path("memory").read_text()).exists()


def test_a_dataset_is_never_copied(project, monkeypatch):
    monkeypatch.setattr(undo_log, "LARGEST_TO_COPY_FOR_APPEND", 4)
    monkeypatch.setattr(undo_log, "LARGEST_TO_COPY_FOR_UPDATE", 4)
    (project / "data").mkdir()
    for name in ("data/train.bin", "data/test.bin", "huge.log"):
        (project / name).write_text("many bytes")
    before, log = contents(project), undo_log.UndoLog(Path("report"), project)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copy2", lambda *_, **__: pytest.fail("it was copied"))
        log.before("move", str(project / "data"), str(project / "raw"))
        os.rename("data", "raw")
        log.before("delete", str(project / "raw/test.bin"))
        os.remove("raw/test.bin")
        log.before("append", str(project / "huge.log"))
        with open("huge.log", "a") as file:
            file.write(" and more")
        with pytest.raises(undo_log.CannotKeep, match="reading only"):
            log.before("update", str(project / "raw/train.bin"))
    folder = log.undo().folder
    assert (contents(project), Path(folder, "written/huge.log.appended").read_text()) == (before, " and more")


def test_a_full_disk_leaves_no_half_copy_that_looks_like_an_original(project, monkeypatch):
    def fill_up(source, target, **_):
        Path(target).write_text("epo")
        raise OSError(errno.ENOSPC, "No space left on device")

    (project / "best.pt").write_text("epoch 199")
    monkeypatch.setattr(shutil, "copy2", fill_up)
    with pytest.raises(undo_log.CannotKeep, match="No space left"):
        undo_log.UndoLog(Path("report"), project).before("write", str(project / "best.pt"))
    assert not [path for path in project.rglob("*") if path.is_file() and path.read_bytes() == b"epo"]
