"""Published files hold no user names, host names or home paths."""

import pytest

from pytest_amdgpu.report.site.build import build
from pytest_amdgpu.results import privacy
from pytest_amdgpu.results.document import Problem
from pytest_amdgpu.results.privacy import anonymous, without_paths
from tests.browser.pages import cell, matrix_of

ADD = "ops/add/float32/forward"


@pytest.mark.parametrize(
    "leak",
    [
        "/home/zelda/model.py",
        "/Users/zelda/model.py",
        r"C:\Users\Zelda Quux\model.py",
        r"'c:\\users\\zelda\\model.py'",
        "/mnt/c/Users/zelda/model.py",
        r"\\wsl.localhost\Ubuntu\home\zelda\model.py",
        r"\\zelda-nas\share\model.py",
        "/tmp/pytest-of-zelda/pytest-1",
        "zelda@quux:~$ python",
        "zelda@quux.example.com",
        "DESKTOP-ZELDA42",
        "/home/zelda is not writable by zelda, nor is /scratch/zelda_runs",
    ],
)
def test_a_name_from_another_machine_is_in_no_published_file(tmp_path, leak):
    texts = {"detail": leak, "hint": leak, "notes": [leak], "script": f"# {leak}\n", "metrics": {leak: [{"a": leak}]}}
    test = cell(f"models/test[{leak}]/float32/forward", "error", problems=[Problem("", "", "error", leak, 1)], **texts)
    build([matrix_of(test, driver=leak, versions={"build": leak}, profile=leak)], tmp_path)
    for path in tmp_path.rglob("*"):
        content = (path.read_bytes() if path.is_file() else b"") + path.name.encode()
        assert b"zelda" not in content.lower(), path
        assert b"quux" not in content.lower(), path


def test_this_machines_names_are_hidden_unless_they_are_ordinary_words(monkeypatch):
    monkeypatch.setattr(privacy, "_own_names", lambda: frozenset({"zelda", "quux-pc", "max", "root"}))
    assert without_paths("[QUUX-PC]:29500 refused zelda") == "[<hidden>]:29500 refused <hidden>"
    assert without_paths("max of a square root") == "max of a square root"


def test_code_data_and_the_rest_of_a_sentence_are_kept():
    script = "data = b'#/home/x1y@abc.de'\nscores = query@key\n"
    detail = "/home/data is full: query@key in memcpy@GLIBC_2.14"
    [kept] = anonymous(matrix_of(cell(ADD, script=script, detail=detail))).cells
    assert (kept.script, kept.detail) == (script, "~ is full: query@key in memcpy@GLIBC_2.14")


def test_tests_that_differ_only_in_a_hidden_name_stay_two_cells():
    cells = [cell(f"models/test[/home/{user}/x]/float32/forward") for user in ("zelda", "quux")]
    assert [one.name for one in anonymous(matrix_of(*cells)).cells] == ["test[~/x]", "test[~/x] (2)"]


@pytest.mark.parametrize("user", ["max", "mnist", "adam", "cifar_cnn", "newsuite", "hung"])
def test_a_users_name_renames_no_curated_cell_and_no_code(monkeypatch, user):
    monkeypatch.setattr(privacy, "_own_names", lambda: frozenset({user, "zelda"}))
    names = ["ops/max", "memory/mnist", "fallback/optim.Adam", "newsuite/cifar_cnn", "models/test[zelda]"]
    problems = [Problem("", "", "timeout", "The process hung", 1, code="hung")]
    cells = anonymous(matrix_of(*(cell(f"{name}/float32/forward", problems=problems) for name in names))).cells
    assert {f"{one.suite}/{one.name}" for one in cells} == {*names[:-1], "models/test[<hidden>]"}
    assert {one.problems[0].code for one in cells} == {"hung"}
