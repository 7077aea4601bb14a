from pathlib import Path

import msgspec
import pytest

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.report import folder
from pytest_amdgpu.results.document import CellKey, Matrix
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.results.summary import script_path

KEY = CellKey("ops", "div.floor_rounding", "float32", "forward")
SAMPLE = Path(__file__).with_name("samples") / "matrix-v1.json"


@pytest.mark.parametrize(
    ("statuses", "decided"),
    [
        (["error", "mismatch", "pass"], "mismatch"),
        (["pass", "unsupported"], "unsupported"),
        (["unsupported", "error"], "error"),
        (["mismatch", "timeout", "crash"], "crash"),
        ([], "not_applicable"),
    ],
)
def test_the_worst_case_decides(statuses, decided):
    assert to_cell(KEY, [Outcome(status=status) for status in statuses]).status == decided


def test_the_smallest_failing_case_is_the_one_shown():
    cases = [Outcome(status="mismatch", family="layout", detail=f"size {size}", size=size) for size in (9, 2, 5)]
    assert to_cell(KEY, cases).detail.startswith("size 2")


def test_scripts_keep_apart_on_a_file_system_that_ignores_case():
    paths = {script_path(CellKey("ops", name, "float32", "forward").cell("error")).lower() for name in ("T", "t")}
    assert len(paths) == 2


def test_the_first_format_opens_whole():
    matrix = msgspec.json.decode(SAMPLE.read_bytes(), type=Matrix)
    saved, loaded = msgspec.json.decode(SAMPLE.read_bytes()), msgspec.to_builtins(matrix)
    assert [{key: new[key] for key in old} for old, new in zip(saved["cells"], loaded["cells"], strict=True)] == saved[
        "cells"
    ]
    assert {cell.status for cell in matrix.cells} >= {"pass", "mismatch", "crash"}


def test_a_failed_write_leaves_the_last_report_and_saves_the_results(tmp_path, monkeypatch):
    matrix = msgspec.json.decode(SAMPLE.read_bytes(), type=Matrix)
    folder.write(matrix, tmp_path)
    before = (tmp_path / "matrix.json").read_bytes()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "repro"))
    with pytest.raises(SetupError, match=r"No space left.*safe in .*amd-matrix-"):
        folder.write(msgspec.structs.replace(matrix, complete=False), tmp_path)
    assert (tmp_path / "matrix.json").read_bytes() == before
    assert not list(tmp_path.glob(".*"))


def test_paths_of_this_machine_stay_out_of_a_cell():
    log = f'File "{msgspec.__file__}", /home/ada/model.py, C:\\Users\\Ada L\\x.py'
    assert (
        to_cell(KEY, [Outcome(status="crash", detail=log)]).detail == 'File "msgspec/__init__.py", ~/model.py, ~\\x.py'
    )


def test_several_checks_in_one_test_add_up_what_they_left_unchecked():
    checks = [
        Outcome(status="pass", metrics={"ops_checked": 5, "ops_unchecked": {"mine::kernel": 2}}),
        Outcome(status="pass", metrics={"ops_checked": 3, "ops_unchecked": {}}),
    ]
    cell = to_cell(CellKey("models", "test_two", "any", "test"), checks)
    assert cell.metrics == {"ops_checked": 8, "ops_unchecked": {"mine::kernel": 2}}
