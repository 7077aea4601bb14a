"""What people come to the pages for, on a desktop and on a phone."""

import pytest

from pytest_amdgpu.results.document import Problem
from tests.browser.pages import button, cell, matches, matrix_of, words

POOL = "ops/nn.functional.avg_pool2d/float32/forward"
POOL_HALF = "ops/nn.functional.avg_pool2d/float16/backward"
CONV = "ops/nn.functional.conv2d/float32/forward"
LAYER_NORM = "ops/nn.functional.layer_norm/float32/forward"
BATCH_NORM = "ops/nn.functional.batch_norm/float32/forward"
SCRIPT, SECOND_SCRIPT = "first_script()", "second_script()"
NO_INFERENCE = "RuntimeError: Cannot set version_counter for inference tensor"
CARD = matrix_of(
    *map(cell, (POOL, LAYER_NORM, BATCH_NORM)),
    cell(
        POOL_HALF,
        "mismatch",
        cases={"pass": 9, "mismatch": 1, "error": 1},
        families={"opinfo": {"pass": 9}, "layout": {"mismatch": 1}, "shapes": {"error": 1}},
        problems=[
            Problem("layout", "channels-last", "mismatch", "Wrong values", 1, decides=True),
            Problem("shapes", "empty", "error", "Refused", 1, detail="Refused the empty one", script=SECOND_SCRIPT),
        ],
        detail="expected 2, got 3",
        script=SCRIPT,
    ),
    cell(CONV, "unsupported"),
    device_name="RX 6600",
    evidence="software",
)
MODELS = matrix_of(
    cell("fallback/mnist/float32/inference"),
    *(
        cell(
            f"fallback/{name}/float32/inference",
            "error",
            problems=[Problem("modes", "inference_mode", "error", NO_INFERENCE, 1)],
        )
        for name in ("gpt", "vit")
    ),
    cell("fallback/lstm/float32/forward", "unsupported", detail="Could not run 'aten::_thnn_fused_lstm_cell' here"),
    cell(
        "memory/mnist/float32/training",
        metrics={
            "peak_bytes": None,
            "fixed shapes": {"bytes": {"live tensors": [3 << 20]}, "growth_per_step": {"live tensors": 2048}},
        },
    ),
    device_name="RX 7900",
)


@pytest.fixture(params=["run", "site"])
def open_either(request, open_report, open_site, viewport):
    def open_page(matrix, **options):
        opener, content = (open_report, matrix) if request.param == "run" else (open_site, [matrix])
        return opener(content, viewport=viewport, **options)

    return open_page


def titles(page):
    return page.locator(".finding-title:visible").all_inner_texts()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_from_the_first_screen_to_a_findings_script_and_cells(open_either):
    page = open_either(CARD, permissions=["clipboard-read", "clipboard-write"])
    first = page.locator(".finding").first
    assert "passes 3 of 5 tests" in page.inner_text(".headline")
    assert page.locator(".headline").bounding_box()["y"] < first.bounding_box()["y"] < 560
    assert page.inner_text(".worst h3") == "The three worst problems"
    assert words(first).startswith("critical avg_pool2d: wrong gradients for channels-last input")

    first.locator("summary").click()
    first.locator(".copy").first.click()
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == SCRIPT
    for expected in ("contiguous()", "Still works ordinary calls", "Origin The device", "expected 2, got 3"):
        assert expected in words(first)
    issue, rerun = first.locator("pre").all_inner_texts()[-2:]
    assert issue == f"pytest-amdgpu findings matrix.json --issue {rerun.removeprefix('--amd-rerun=')}"
    assert fits(page)

    first.get_by_text("Show its 1 cell").click()
    assert matches(page) == {POOL_HALF}
    button(page, POOL_HALF).click()
    details = page.locator("#details", has_text="works, except")
    details.wait_for()
    assert details.locator(".finding").count() == 2
    for expected in ("contiguous()", "Skip the call when an input is empty", "Refused the empty one", SECOND_SCRIPT):
        assert expected in words(details)


def test_search_takes_layers_words_dtypes_and_slips(open_either):
    page = open_either(CARD)
    for query, count in {"AvgPool2d": 2, "channels-last": 1, "avg_pool2d fp32": 0}.items():
        page.fill("#q", query)
        assert sum(title.startswith("avg_pool2d") for title in titles(page)) == len(titles(page)) == count, query
        assert not count or page.locator(".finding").first.bounding_box()["y"] < 740

    page.goto(f"{page.url}&view=ops")
    for query, expected in {
        "AvgPool2d": {POOL, POOL_HALF},
        "avg_pool2d float16": {POOL_HALF},
        "backward avg pool": {POOL_HALF},
        "torch.half": {POOL_HALF},
        "nn.Conv2d(3, 8) FP32": {CONV},
        "LayerNorm, torch.nn.BatchNorm2d": {LAYER_NORM, BATCH_NORM},
        "conv2d bf16": set(),
    }.items():
        page.fill("#q", query)
        assert matches(page) == expected, query
        assert page.is_visible("#no-match") == (not expected)

    for query, meant in {"conv2d flaot32": "conv2d float32", "AvgPol2d fp16": "avg_pool2d fp16"}.items():
        page.fill("#q", query)
        assert words(page.locator("#suggestions")) == f"Did you mean {meant}"
        assert page.is_hidden("#no-match")
    page.click("#suggestions button")
    assert matches(page) == {POOL_HALF}


def test_hundreds_of_findings_stay_folded_until_asked_for(open_report, viewport):
    cells = (cell(f"ops/op{number}/float32/forward", "error", detail=f"Fault {'x' * number}") for number in range(300))
    page = open_report(matrix_of(*cells), viewport=viewport)
    assert len(titles(page)) == 6
    page.get_by_text("Show 294 more").click()
    assert len(titles(page)) == 300
    page.fill("#q", "op299")
    assert len(titles(page)) == 1
    assert fits(page)


def test_which_models_run_what_they_need_and_the_way_back(open_site, viewport):
    page = open_site([CARD, matrix_of(cell(POOL), device_name="Other"), MODELS], viewport=viewport)
    page.locator("#views button", has_text="Which models run").click()
    runs, changed, blocked = map(words, page.locator(".models-summary li").all())
    assert runs == "✓ runs: mnist in float32"
    assert changed.startswith("✓ runs, with a change: gpt, vit in float32 What to do: Use torch.no_grad() in place")
    assert blocked.startswith("∅ unsupported: lstm in float32 aten::_thnn_fused_lstm_cell What to do: Replace")
    assert page.locator(".models-summary li").first.bounding_box()["y"] < 740
    assert fits(page)

    page.locator("#views button", has_text="Memory").click()
    assert "pass not measurable 3 MiB 2 KiB" in words(page.locator("#view tbody"))

    page.locator("#views button", has_text="Findings").click()
    page.get_by_text("The run's page").first.click()
    assert "RX 6600" in page.inner_text("h1")
    page.click("#back")
    assert page.inner_text("h1") == "PyTorch op support"


def test_a_finding_goes_once_a_later_run_has_measured_its_cells(open_site):
    early = matrix_of(cell(POOL, "crash"), cell(CONV, "crash"), started="2026-01-01")
    page = open_site([early, matrix_of(cell(POOL), started="2026-02-01")])
    assert [title.partition(":")[0] for title in titles(page)] == ["conv2d"]
