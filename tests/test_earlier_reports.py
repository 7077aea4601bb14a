"""A narrow run never costs the results of a wide one."""

import json
from pathlib import Path

import pytest

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.matrix.document import CellKey, Environment, Matrix, RunInfo
from pytest_amdgpu.matrix.storage import encode, read_matrix
from pytest_amdgpu.report.earlier import MOST_KEPT, EarlierReports

OPS = ("--amd-backend=sim", "--amd-suite=ops", "--amd-depth=quick", "--amd-dtypes=int64")


def test_a_wider_report_moves_whole_and_the_summary_says_where(pytester, run_pytest):
    report = pytester.path / "amd-report"
    run_pytest(*OPS, "--amd-ops=abs,neg", faults="spoil@neg")
    before = {path.relative_to(report): path.read_bytes() for path in report.rglob("*.*")}
    assert any(path.suffix == ".py" for path in before)
    run_pytest(*OPS, "--amd-ops=abs").stdout.fnmatch_lines(["*was moved to *earlier*"])
    (place,) = (report / "earlier").iterdir()
    assert {path.relative_to(place): path.read_bytes() for path in place.rglob("*.*")} == before


def test_a_narrower_resume_keeps_the_journal(pytester, run_pytest):
    run_pytest(*OPS, "--amd-ops=abs,flip,neg,sinh", "-x", faults="spoil@neg")
    assert run_pytest(*OPS, "--amd-ops=abs", "--amd-resume", faults="spoil@sinh").ret == 0
    lines = (pytester.path / "amd-report/journal.jsonl").read_bytes().split()
    assert any(b'"ops/neg/int64/forward"' in line for line in lines)
    assert run_pytest(*OPS, "--amd-ops=abs,flip,neg,sinh", "--amd-resume", faults="spoil@sign").ret == 1
    assert not (pytester.path / "amd-report/journal.jsonl").exists()


def test_a_narrow_run_keeps_the_journal_of_a_run_that_was_cut_off(pytester, run_pytest):
    run_pytest(*OPS, "--amd-ops=abs,flip,neg,sinh", "-x", faults="spoil@neg")
    run_pytest(*OPS, "--amd-ops=abs")
    (place,) = (pytester.path / "amd-report/earlier").iterdir()
    assert len(json.loads((place / "matrix.json").read_bytes())["cells"]) == 4
    assert b"ops/flip/" in (place / "journal.jsonl").read_bytes()


def save(folder, names, depth="quick", cases=1):
    cells = [CellKey("ops", name, "float32", "forward").cell("pass", cases={"pass": cases}) for name in names]
    environment = Environment(backend="sim", device_name="", torch="2")
    matrix = Matrix(complete=True, evidence="simulated", environment=environment, run=RunInfo(depth=depth), cells=cells)
    earlier = EarlierReports(folder)
    earlier.make_way_for(matrix)
    (folder / "matrix.json").write_bytes(encode(matrix))
    return earlier.moved_to


def test_only_a_report_with_more_in_it_is_moved(tmp_path):
    assert not save(tmp_path, "ab")
    assert not save(tmp_path, "ab")
    assert not save(tmp_path, "abc", "standard", cases=9)
    assert save(tmp_path, "abc", "quick")


def test_a_report_that_cannot_move_whole_stays_whole(tmp_path, monkeypatch):
    def rename(path, target, sound=Path.rename):
        if path.name == "matrix.json":
            raise PermissionError(13, "Sharing violation")
        return sound(path, target)

    save(tmp_path, "ab")
    (tmp_path / "matrix.html").write_text("old")
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(SetupError, match="close any program"):
        save(tmp_path, "a")
    assert (tmp_path / "matrix.html").read_text() == "old"
    assert not list(tmp_path.glob("earlier/*"))


def test_the_folder_is_bounded_and_keeps_the_fullest_and_the_users_own(tmp_path):
    (tmp_path / "earlier/mine").mkdir(parents=True)
    for names in ("abcdefgh", *"ijklmnopqrstu"):
        save(tmp_path, names)
    kept = [read_matrix(path.parent) for path in tmp_path.glob("earlier/*/matrix.json")]
    assert sorted(len(matrix.cells) for matrix in kept) == [*[1] * (MOST_KEPT - 1), 8]
    assert (tmp_path / "earlier/mine").exists()
