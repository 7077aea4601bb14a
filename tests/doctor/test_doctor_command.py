"""The command on saved facts and on logs, neither of which starts a process."""

import io
import json
import re
import sys
from pathlib import Path

import pytest

from pytest_amdgpu.cli import main

SAMPLE = Path(__file__).with_name("samples") / "diagnosis-v1.json"
LOG = "step 1\r\nAttempting to use hipBLASLt on an unsupported architecture!\r\nHIP error: invalid device function\r\n"


@pytest.fixture
def doctor(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main(["doctor", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_facts_are_diagnosed_afresh(doctor, tmp_path, encoding):
    saved = json.loads(SAMPLE.read_text()) | {"findings": ["stale"], "a later addition": 1}
    (tmp_path / "theirs.json").write_text(json.dumps(saved), encoding=encoding)
    status, output = doctor("--from", tmp_path / "theirs.json", "--json")
    diagnosis = json.loads(output)
    assert (status, diagnosis["usable"], diagnosis["recommendation"]["backend"]) == (1, [], "rocm")
    assert [finding["id"] for finding in diagnosis["findings"]] == ["gfx-target-missing", "override-needed"]
    assert list(diagnosis["findings"][0]) == ["id", "severity", "message", "fix"]


@pytest.mark.parametrize(
    "said", [{"detail": "DirectML lists no adapter"}, {"detail": "Reworded", "code": "no_adapter"}]
)
def test_a_step_is_known_by_its_code_or_in_an_old_report_by_its_words(doctor, tmp_path, said):
    saved = json.loads(SAMPLE.read_text())
    saved["facts"]["probes"]["directml"] = {"steps": [{"name": "list devices", "status": "error", **said}]}
    (tmp_path / "old.json").write_text(json.dumps(saved))
    findings = json.loads(doctor("--from", tmp_path / "old.json", "--json")[1])["findings"]
    assert "directml-no-adapter" in [finding["id"] for finding in findings]


def test_a_secret_in_saved_facts_is_not_printed(doctor, tmp_path):
    saved = json.loads(SAMPLE.read_text())
    step = {"name": "list devices", "status": "error", "detail": "no answer from https://ada:FAKE123@proxy"}
    saved["facts"]["probes"]["directml"] = {"steps": [step]}
    (tmp_path / "old.json").write_text(json.dumps(saved))
    output = doctor("--from", tmp_path / "old.json", "--json")[1]
    assert "https://<secret>@proxy" in output
    assert "FAKE123" not in output


def test_a_bug_report_holds_the_facts_to_diagnose_it_again(doctor, tmp_path):
    _, report = doctor("--from", SAMPLE, "--markdown")
    assert "**error `gfx-target-missing`**" in report
    assert "```\nexport HSA_OVERRIDE_GFX_VERSION=10.3.0\n```" in report
    for pasted in (report, report.replace("\n", "\r\n"), re.search(r"```json\n(.*)\n```", report)[1]):
        (tmp_path / "pasted").write_bytes(pasted.encode())
        assert doctor("--from", tmp_path / "pasted") == doctor("--from", SAMPLE)


def test_a_drivers_text_can_move_no_cursor_and_make_no_markup(doctor, tmp_path):
    odd = json.dumps("\x1b[2J <b>@team | ``` [x](y)\n    indented")[1:-1]
    (tmp_path / "odd.json").write_text(SAMPLE.read_text().replace("RX 6600", odd))
    assert "\x1b" not in doctor("--from", tmp_path / "odd.json")[1]
    prose = doctor("--from", tmp_path / "odd.json", "--markdown")[1].partition("<details>")[0]
    assert not re.search(r"<b>|@team|\[x\]|\x1b", prose)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("System  Linux", "this is not JSON"),
        (SAMPLE.read_text()[:500], "cut short"),
        ('{"format_version": 1, "cells": []}', "is a matrix, not a diagnosis"),
        ('{"format_version": 2, "kind": "diagnosis"}', "Upgrade pytest-amdgpu"),
        ('{"format_version": 1, "kind": "diagnosis", "facts": {"system": 3}}', "$.facts.system"),
        ('```json\n{"format_version": 1, "facts": {', "Copy the whole report"),
    ],
    ids=["empty", "text", "cut", "matrix", "newer", "wrong type", "cut report"],
)
def test_a_bad_file_is_refused_with_its_cause(doctor, tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    status, output = doctor("--from", tmp_path / "bad.json")
    assert status == 4
    assert message in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--from", "nowhere.json"], "cannot read the diagnosis"),
        (["--timeout", "nan"], "is not a time limit"),
        (["--json", "--markdown"], "not allowed with"),
        (["--explain"], "2>&1"),
        (["--explain", "nowhere/train.log"], "no such file"),
    ],
)
def test_bad_options_are_refused(doctor, arguments, message):
    status, output = doctor(*arguments)
    assert status == 4
    assert message in output


@pytest.mark.parametrize(
    "log", [LOG.encode(), LOG.encode("utf-16"), b"\xb2\xce\xff" + LOG.encode()], ids=["utf-8", "utf-16", "mixed"]
)
def test_a_log_is_explained_from_standard_input_or_a_file_with_errors_first(doctor, tmp_path, log):
    (tmp_path / "train.log").write_bytes(log)
    status, output = doctor("--explain", "--json", stdin=log)
    assert (status, output) == doctor("--explain", tmp_path / "train.log", "--json")
    assert [finding["id"] for finding in json.loads(output)["findings"]] == ["gfx-target-missing", "hipblaslt-fallback"]


def test_the_status_says_whether_a_text_is_known(doctor):
    status, output = doctor("--explain", 'x.to("dml")')
    assert (status, "torch_directml.device()" in output) == (0, True)
    assert doctor("--explain", "x.to(dml)")[0] == 0  # as Windows PowerShell passes it on
    assert doctor("--explain", "ZeroDivisionError " * 999)[0] == 1
