"""The pages say only what was measured, whatever a newcomer types."""

import gzip
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_amdgpu.report.headline import headline
from pytest_amdgpu.results.document import Problem
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.storage import read_matrix
from pytest_amdgpu.results.support import LEVELS, supports
from tests.browser.pages import button, cell, details_text, matches, matrix_of, words
from tests.random_matrices import random_matrix
from tests.test_findings import op

SAMPLES = Path(__file__).parents[1] / "samples"
QUICK = "Quick depth: the model and its inputs are shrunk, so the figures are not comparable."
ERROR = "RuntimeError: tensor of rank 9 exceeds what the driver takes for Half"
ADD, MM, FLIP = (f"ops/{name}/float32/forward" for name in ("add", "mm", "flip"))


def workloads(device_name):
    speed = {"samples_per_second": 40, "float16_speedup": 0.9}
    return matrix_of(
        cell("throughput/gpt/float32/training", metrics={"samples_per_second": 20}, notes=[QUICK]),
        cell("throughput/gpt/float16/training", metrics=speed, notes=[QUICK]),
        cell("memory/gpt/float32/training", metrics={"peak_bytes": 1 << 20}, notes=[QUICK]),
        cell("fallback/lstm/float32/forward", "unsupported", detail="No kernel.", hint="Use `loop()` instead."),
        device_name=device_name,
    )


CARD = matrix_of(
    op("add"),
    op("mm", fails="layout: transposed"),
    op("addmm", "addmm", fails="opinfo"),
    op("flip", fails="shapes: rank above 8", status="error", cause=ERROR),
    op("lerp", placement="fallback", fallback_ops=["aten::lerp.Scalar_out"]),
    backend="directml",
    device_name="RX 6600",
)
OTHER = matrix_of(op("add"), op("add", dtype="float16"), op("sort"), backend="vulkan", device_name="llvmpipe")


def tab(page, title):
    page.locator("#views button", has_text=title).click()


def test_the_h200s_first_screen(open_report, tmp_path):
    path = tmp_path / "h200.json"
    path.write_bytes(gzip.decompress((SAMPLES / "h200-ops.json.gz").read_bytes()))
    page = open_report(read_matrix(path))
    assert "Judged by pytest-amdgpu 0.1.0" in page.inner_text("#caveat")
    assert "5,044 of 5,461 tests" in page.inner_text(".headline")
    assert "Of 5,461 cells" in page.text_content("#overview")
    assert page.locator(".worst .advice:visible").count() == 3
    assert words(page.locator(".finding-group h3").last).startswith("False alarms of an older pytest-amdgpu")
    page.fill("#q", "nn.RNN")
    assert words(page.locator(".finding").first).startswith("low nn.RNN: slightly wrong values")
    page.fill("#q", "instance_norm")
    assert "critical" not in words(page.locator("#view"))
    assert "our false alarm" in words(page.locator(".finding", has_text="bit equality"))


def test_the_null_adapters_partial_support_and_refused_fallback(open_report):
    page = open_report(read_matrix(SAMPLES / "null-adapter-ops.json"), "#q=avg_pool2d")
    assert re.match("avg_pool2d: partly supported.*ivisor", words(page.locator("#answers")))
    page.fill("#q", "aten::_thnn_fused_lstm_cell")
    assert page.locator(".finding-title").all_inner_texts() == ["nn.LSTM: not supported"]
    tab(page, "Ops")
    page.locator("[data-cell]").first.click()
    assert not re.search("(?i)falls? back to the CPU|with CPU fallback", details_text(page))


def test_an_errors_text_a_backends_name_and_a_search_after_a_finding_find_results(open_site):
    page = open_site([CARD, OTHER], "#view=ops")
    traceback = f'Traceback (most recent call last):\n  File "a.py", line 3\n{ERROR.replace("9", "11")}'
    for pasted in (ERROR, "exceeds what the driver", traceback):
        page.fill("#q", pasted)
        assert matches(page) == {FLIP}
    for typed, card, count in (("DirectML", "RX 6600", 5), ("rx 6600", "RX 6600", 5), ("add on vulkan", "llvmpipe", 2)):
        page.fill("#q", typed)
        assert (page.locator("#grid .environment b").all_inner_texts(), len(matches(page))) == ([card], count)
        assert page.input_value("#q") == typed

    page.click("#clear")
    tab(page, "Findings")
    page.locator(".finding summary").first.click()
    page.get_by_text("Show its 1 cell").click()
    page.fill("#q", "sort")
    assert matches(page) == {"ops/sort/float32/forward"}


def test_passed_untested_and_filtered_out_look_different(open_site):
    page = open_site([CARD, OTHER], "#view=ops&q=sort")
    assert [words(line).partition(": ")[2][:10] for line in page.locator("#answers li").all()] == [
        "not tested",
        "works simu",
    ]
    assert page.locator("#grid tbody tr").first.locator("td").all_inner_texts() == ["\u2013", "\u2013", "✓", "\u2013"]
    page.select_option("#status", "failing")
    assert words(page.locator("#no-match.filtered")).startswith("Filtered out")
    page.fill("#q", "histogramdd")
    assert words(page.locator("#no-match.untested")).endswith("was not tested.")


def test_an_ops_own_findings_come_first(open_report):
    page = open_report(CARD)
    assert page.locator(".finding-title").first.inner_text().startswith("addmm")
    page.fill("#q", "mm")
    assert [title.partition(":")[0] for title in page.locator(".finding-title").all_inner_texts()] == ["mm", "addmm"]


def test_any_failure_keeps_the_models_that_are_refused(open_site):
    page = open_site([workloads("A")], "#view=workloads&status=failing")
    assert page.locator("#workloads tbody .code").all_inner_texts() == ["lstm"]


@pytest.mark.parametrize("names", ["A", "AB"])
def test_figures_keep_their_note_and_float16_has_one_speedup(open_site, names):
    page = open_site(map(workloads, names))
    for title, cells in (("Memory", 1), ("Throughput", 2)):
        tab(page, title)
        page.wait_for_selector("#view table")
        assert page.inner_text("#view").count(QUICK) == cells * len(names)
    if len(names) > 1:
        page.locator(".alone a").first.click()
    page.wait_for_selector("#view figure")
    assert re.findall("([\\d.]+)\u00d7", page.inner_text("#view")) == ["0.9"]
    button(page, "throughput/gpt/float16/training").click()
    page.wait_for_selector("#details .pairs")
    assert "float16_speedup 0.9" in details_text(page)


def test_the_first_screen_labels_predictions_workarounds_and_models(open_report):
    markup = "<img src=x onerror=console.log(1)>"
    target = {"target": "gfx1100", "card": "RX 7900 XTX", "system": "Linux", "build": "torch 2.9", "reasons": []}
    targets = [
        {**target, "prediction": "no known blocker"},
        {**target, "target": "gfx1030", "card": "RX 6800", "prediction": "blocked", "reasons": [f"No FP8 {markup}"]},
    ]
    mended = op("mm", fails="opinfo", metrics={"workaround": "Use `.contiguous()`.", "models": ["timm/vit", markup]})
    program = cell("models/train.py/any/test", metrics={"targets": targets})
    page = open_report(matrix_of(mended, op("flip", fails="opinfo"), program))
    assert words(page.locator(".targets h3")) == "ROCm targets predicted, not measured on these cards"
    clear, blocked = map(words, page.locator(".targets li").all())
    assert "RX 7900 XTX on Linux: no known blocker (gfx1100, assuming torch 2.9)" in clear
    assert re.search(f"RX 6800 on Linux: blocked .* No FP8 {re.escape(markup)}", blocked)
    verified, suggested = map(words, page.locator(".finding-brief").all())
    assert "Use .contiguous(). verified on the device: simulated, not AMD hardware" in verified
    assert f"Real models whose recorded calls fail: timm/vit, {markup}" in verified
    assert "suggested, not verified" in suggested
    assert page.locator("img").count() == 0


def test_no_view_shows_backticks_or_overflows_a_phone(open_site):
    quoted = Problem("", "", "error", f"Call `{'x' * 90}` first", 1)
    broken = cell("export/gpt.onnx/float32/inference", "error", problems=[quoted], notes=["See `notes`."])
    matrices = [CARD, OTHER, replace(workloads("A"), cells=[*workloads("A").cells, broken]), workloads("B")]
    page = open_site(matrices, viewport={"width": 320, "height": 700})
    for view in page.locator("#views button").all():
        view.click()
        page.wait_for_selector("#view :is(table, .headline)")
        assert "`" not in page.inner_text("body")
        assert page.evaluate("[...document.querySelectorAll('html, table')].every(x => x.scrollWidth <= 320)")


@pytest.mark.parametrize("seed", range(4))
def test_both_pages_agree_with_the_other_formats_on_a_random_matrix(open_report, open_site, seed):
    """test_support.py holds the other formats against the same function."""
    matrix = random_matrix(seed)
    expected = supports(as_far_as_shown(matrix))
    for page in (open_report(matrix), open_site([matrix])):
        assert page.inner_text(".headline") == headline(matrix, findings(matrix))
        assert f"Of {len(expected)} ops," in page.inner_text("#view")
        assert f"Of {len(matrix.cells)} cells" in page.text_content("#overview")
        answers = page.evaluate(
            """names => names.map((q) => {
                history.replaceState(null, "", `#${new URLSearchParams({ q })}`);
                dispatchEvent(new Event("hashchange"));
                return document.querySelector("#answers .support").textContent;
            })""",
            list(expected),
        )
        assert answers == [str(support).replace("`", "") for support in expected.values()]
        assert set(page.locator("#support option").all_text_contents()) == {
            "all",
            *(LEVELS[support.level] for support in expected.values()),
        }
