"""matrix.html as text. What it does in a browser is tested in browser/."""

import json
import re
import subprocess
import sys
from html import unescape

import pytest

from pytest_amdgpu.report.html import render
from pytest_amdgpu.report.wording import STATUS_LOOKS
from pytest_amdgpu.results.document import WORST_FIRST, CellKey, Environment, Matrix, Problem, RunInfo
from pytest_amdgpu.results.summary import CAVEATS
from pytest_amdgpu.results.support import works_except


def cell(name="add", status="pass", dtype="float32", suite="ops", **fields):
    return CellKey(suite, name, dtype, "forward").cell(status, **fields)


def failing(name, cause):
    return cell(name, "error", problems=[Problem("shapes", "empty", "error", cause, 1)])


def page_of(*cells, **fields):
    environment = Environment(backend="directml", device_name="Radeon", torch="2.4.1", versions={"dml": "0.2.5"})
    defaults = {"complete": True, "evidence": "amd-hardware", "environment": environment}
    return render(Matrix(cells=list(cells), **defaults | fields))


def text_of(page):
    markup = re.sub(r"<(script|style)\b.*?</\1>", "", page, flags=re.DOTALL)
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page)[1])


def cells_of(page):
    return [one for name, chunk in data_of(page)["details"].items() if name != "findings" for one in chunk]


def test_header_says_what_was_measured():
    text = text_of(page_of(cell(), run=RunInfo(started="2026-01-02", depth="quick")))
    assert text.index("Radeon on directml") < text.index("torch 2.4.1 dml")
    assert "torch 2.4.1 dml 0.2.5 Date 2026-01-02 Depth quick" in text


@pytest.mark.parametrize("evidence", CAVEATS)
def test_other_evidence_gets_a_banner(evidence):
    assert CAVEATS[evidence] in text_of(page_of(cell(), evidence=evidence))


def test_a_whole_run_on_amd_hardware_gets_no_warning():
    assert not re.search("(?i)not AMD hardware|Incomplete|catalogue", text_of(page_of(cell())))


def test_gaps_in_the_run_are_named():
    text = text_of(page_of(cell(), complete=False, uncatalogued_ops=["new_op", "newer_op"]))
    assert "Incomplete run" in text
    assert "2 ops of this torch that the catalogue lacks new_op, newer_op" in text


def test_totals_have_their_denominator():
    cells = [cell(placement="fallback"), cell(dtype="bool"), cell("mul", "crash"), cell("resnet", suite="fp16")]
    text = text_of(page_of(*cells))
    for total in ("Of 4 cells , covering 2 ops", "3 pass", "1 crash", "1 with CPU fallback"):
        assert total in text
    assert "unknown for 2 passing cells" in text


def test_known_suites_come_in_their_order_and_others_follow():
    cells = [cell(suite="custom"), cell(suite="memory"), cell("gpt", "leak", suite="memory"), cell()]
    assert [suite["title"] for suite in data_of(page_of(*cells))["suites"]] == ["Ops", "Memory", "custom"]


def test_an_empty_matrix_says_so():
    assert data_of(page_of())["columns"][0]["headline"] == "Nothing was checked."


def test_a_link_to_a_finding_survives_a_change_of_rank():
    def keys(*cells):
        return [finding["id"] for finding in data_of(page_of(*cells))["details"]["findings"]]

    assert keys(failing("mul", "b")) == keys(failing("mul", "b"), failing("add", "a"))[1:]


@pytest.mark.parametrize(
    ("status", "families", "expected"),
    [
        ("error", {"opinfo": {"pass": 3}}, ["shapes: empty"]),
        ("error", {"models": {"pass": 1, "not_applicable": 1}}, ["shapes: empty"]),
        ("crash", {"opinfo": {"pass": 3}, "layouts": {"crash": 1}}, ["shapes: empty", "layouts"]),
        ("error", {"opinfo": {"pass": 3, "unsupported": 1}}, []),
        ("error", {"opinfo": {"not_applicable": 3}}, []),
        ("error", {"layouts": {"pass": 3}}, []),
    ],
)
def test_works_except_needs_a_base_family_that_passes(status, families, expected):
    problems = [Problem("shapes", "empty", "error", cause, 1) for cause in ("one", "another")]
    subject = cell(status=status, families={"shapes": {"error": 2}, **families}, problems=problems)
    assert works_except(subject) == expected


def test_a_raw_run_on_the_null_adapter_shows_no_values():
    wrong = cell(status="mismatch", problems=[Problem("opinfo", "", "mismatch", "Wrong values", 1)], detail="got 12345")
    page = page_of(
        wrong,
        environment=Environment(
            backend="directml", device_name="Null AMD Radeon", computes_nothing=True, torch="2.4.1"
        ),
    )
    assert ([one["status"] for one in cells_of(page)], data_of(page)["details"]["findings"]) == (["unchecked"], [])
    assert not re.search("12345|Radeon", page)


def test_every_status_has_a_symbol_of_its_own():
    assert len({STATUS_LOOKS[status].symbol for status in WORST_FIRST}) == len(WORST_FIRST)


def test_non_finite_metrics_are_spelled_out():
    page = page_of(cell(metrics={"max_abs_error": float("inf"), "losses": [0.0, float("nan")]}))
    assert cells_of(page)[0]["metrics"] == {"max_abs_error": "inf", "losses": [0.0, "nan"]}


def test_driver_text_cannot_become_markup_or_break_the_encoding():
    hostile = "</script><!--<img src=x onerror=alert(1)>\u2028\x00\udc80显卡"
    page = page_of(failing(hostile, hostile), environment=Environment(backend="x", device_name=hostile, torch="2"))
    assert page.count("</script>") == 2
    assert "<img" not in page
    assert b"\x00" not in page.encode("utf-8")
    assert data_of(page)["cells"][0]["name"] == hostile


def test_the_renderer_imports_neither_torch_nor_pytest():
    program = "import sys, pytest_amdgpu.report.html; print({'torch', 'pytest'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
