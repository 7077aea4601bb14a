"""We move or delete only what we wrote, and never the last copy of a measurement."""

import json
import os
import random
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.cli import main
from pytest_amdgpu.report import folder
from pytest_amdgpu.report.earlier import ALWAYS_KEPT, EarlierReports
from pytest_amdgpu.results.document import RunInfo
from pytest_amdgpu.results.storage import encode, read_matrix
from tests.browser.pages import cell, matrix_of, saved
from tests.test_report import contents

pytestmark = pytest.mark.end_to_end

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


def test_a_run_on_another_backend_keeps_the_report_and_the_journal(pytester, run_pytest):
    run_pytest(*OPS, "--amd-ops=abs,neg,sinh", "-x", faults="spoil@neg")
    run_pytest(*OPS, "--amd-ops=abs,neg,sinh", "--amd-backend=cpu").stdout.fnmatch_lines(["*was moved to *earlier*"])
    (place,) = (pytester.path / "amd-report/earlier").iterdir()
    assert read_matrix(place).environment.backend == "sim"
    assert b"ops/abs/" in (place / "journal.jsonl").read_bytes()


def test_starting_again_leaves_nothing_of_a_run_that_it_repeats(pytester, run_pytest):
    run_pytest(*OPS, "--amd-ops=abs,neg,sinh", "-x", faults="spoil@neg")
    run_pytest(*OPS, "--amd-ops=abs,neg,sinh", faults="spoil@neg")
    assert sorted(os.listdir(pytester.path / "amd-report")) == ["matrix.html", "matrix.json", "repro"]


def test_a_check_with_other_arguments_keeps_the_last(pytester):
    pytester.makepyfile(train="import torch; torch.ones(2).cuda().neg()")
    for size in ("large", "tiny"):
        assert (
            pytester.run(sys.executable, "-m", "pytest_amdgpu", "check", "--amd-backend=sim", "train.py", size).ret == 0
        )
    assert len(list(pytester.path.glob("amd-report/earlier/*/matrix.json"))) == 1


def test_a_report_in_the_users_own_folder_touches_nothing_of_theirs(pytester, run_pytest):
    names = ("repro/issue123.py", "earlier/2020-01-01-000000/matrix.json", "files/run/best.pt", ".lock", ".running-1")
    theirs = [pytester.path / name for name in (*names, "matrix.json")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"python": ["3.10"]}')
    refused = run_pytest(*OPS, "--amd-ops=abs", "--amd-report=.")
    assert refused.ret == 4
    refused.stderr.fnmatch_lines(["*matrix.json: it is not a file that pytest-amdgpu wrote*"])
    theirs.append(theirs.pop().rename(pytester.path / "ci.json"))
    for op in ("neg", "abs"):
        assert run_pytest(*OPS, f"--amd-ops={op}", "--amd-report=.", faults=f"spoil@{op}").ret == 1
    assert {path.read_text() for path in theirs} == {'{"python": ["3.10"]}'}
    assert sorted(os.listdir(pytester.path / "repro")) == ["issue123.py", "ops-abs-int64-forward.py"]


@pytest.mark.parametrize("name", ["matrix.json", "matrix.html", "journal.jsonl", "repro", "earlier"])
def test_a_folder_where_a_file_of_the_users_is_in_the_way_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(SetupError, match=f"{name}: it is not a file that pytest-amdgpu wrote"):
        folder.claim(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"mine": 1}'}


def measured(names, status="pass", cases=1, fields=None, run=None, **environment):
    fields = {"cases": {status: cases}, "script": f"# {status}\n", **(fields or {})}
    cells = [cell(f"ops/{name}/float32/forward", status, **fields) for name in names]
    return replace(matrix_of(*cells, **environment), run=RunInfo(**{"depth": "quick", **(run or {})}))


def save(place, matrix):
    earlier = EarlierReports(place)
    earlier.make_way_for(matrix)
    folder.write(matrix, place)
    earlier.prune(matrix)
    return earlier.moved_to


def test_a_report_that_is_all_measured_again_is_replaced(tmp_path):
    assert not save(tmp_path, measured("ab"))
    assert not save(tmp_path, measured("ab"))
    assert not save(tmp_path, measured("abc", cases=9, run={"depth": "standard"}))


@pytest.mark.parametrize(
    "difference",
    [
        {"names": "a"},
        {"cases": 2},
        {"status": "crash"},
        {"status": "not_applicable"},
        {"backend": "cpu"},
        {"device": "cuda:1"},
        {"device_name": "Another"},
        {"driver": "2"},
        {"torch": "3"},
        {"evidence": "predicted"},
        {"settings": {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}},
        {"run": {"options": {"--amd-data": "other"}}},
        {"run": {"arguments": "other"}},
        {"run": {"depth": "full"}},
        {"fields": {"metrics": {"steps": 100}}},
        {"fields": {"families": {"layouts": {"pass": 1}}}},
    ],
    ids=str,
)
def test_a_report_with_anything_that_the_next_lacks_is_kept(tmp_path, difference):
    save(tmp_path, old := measured(**{"names": "b"} | difference))
    assert (save(tmp_path, measured("b")) / "matrix.json").read_bytes() == encode(old)


def test_a_damaged_matrix_is_kept(tmp_path):
    (tmp_path / "matrix.json").write_bytes(cut := encode(measured("ab"))[:-30])
    folder.claim(tmp_path)()
    assert (save(tmp_path, measured("ab")) / "matrix.json").read_bytes() == cut


@pytest.mark.parametrize("status", ["pass", "error"])
def test_a_script_that_was_edited_or_copied_is_the_users(tmp_path, status):
    save(tmp_path, measured("ab"))
    theirs = [tmp_path / "repro/ops-a-float32-forward.py", tmp_path / "repro/copy.py"]
    for path in theirs:
        path.write_text(f"{folder.SCRIPT_MARK}, and then edited")
    save(tmp_path, new := measured("ab", status))
    assert folder.write(new, tmp_path) == theirs[:1]
    assert all(path.read_text().endswith("edited") for path in theirs)
    assert (tmp_path / "repro/ops-b-float32-forward.py").read_text() == f"# {status}\n"


def test_a_report_that_cannot_move_whole_stays_whole(tmp_path, monkeypatch):
    def rename(path, target, sound=Path.rename):
        if path.name == "matrix.json":
            raise PermissionError(13, "Sharing violation")
        return sound(path, target)

    save(tmp_path, measured("ab"))
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(SetupError, match="close any program"):
        save(tmp_path, measured("a"))
    assert contents(tmp_path) == before
    assert not list(tmp_path.glob("earlier/*"))


def test_no_sequence_of_runs_loses_a_measurement_and_repeats_do_not_pile_up(tmp_path):
    chance, everything = random.Random(0), set()
    for _ in range(40):
        names, backend = chance.sample("abcd", chance.randint(1, 2)), chance.choice(["sim", "cpu"])
        everything |= {(backend, name) for name in names}
        save(tmp_path, measured(names, backend=backend))
        kept = [read_matrix(path) for path in tmp_path.rglob("matrix.json")]
        assert {(matrix.environment.backend, one.name) for matrix in kept for one in matrix.cells} == everything
        assert len(kept) <= ALWAYS_KEPT + len(everything)


def test_an_earlier_report_that_the_user_added_to_is_never_pruned(tmp_path):
    save(tmp_path, measured("a"))
    place = save(tmp_path, measured("b"))
    (place / "repro/notes.txt").write_text("mine")
    before = contents(place)
    for name in "ab" * ALWAYS_KEPT:
        save(tmp_path, measured(name))
    assert contents(place) == before
    assert len(os.listdir(tmp_path / "earlier")) == ALWAYS_KEPT + 1


def test_merge_overwrites_neither_a_file_of_the_users_nor_other_results(tmp_path, capsys):
    first, second = saved(tmp_path, measured("a"), measured("b"))
    out = tmp_path / "all.json"
    out.write_text("mine")
    assert main(["merge", first, "--out", str(out)]) == 4
    assert out.read_text() == "mine"
    out.unlink()
    assert main(["merge", first, "--out", str(out)]) == main(["merge", first, second, "--out", str(out)]) == 0
    assert not (tmp_path / "earlier").exists()
    both = out.read_bytes()
    assert main(["merge", second, "--out", str(out)]) == 0
    assert "was moved to" in capsys.readouterr().out
    assert [path.read_bytes() for path in tmp_path.glob("earlier/*/all.json")] == [both]
