"""The site as a reader uses it."""

import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from pytest_amdgpu.report.site.build import build
from pytest_amdgpu.results.document import CellKey, Problem
from tests.browser.pages import button, cell, matches, matrix_of, words

ADD, ADD_HALF, ADD_BACKWARD = "ops/add/float32/forward", "ops/add/float16/forward", "ops/add/float32/backward"
LERP, MM = "ops/lerp/float32/forward", "ops/mm/float32/forward"
SPEED = "throughput/gpt/float32/training"
SCRIPT = "import torch\n\nprint(torch.ones(1).half() + 1)\n"
ON_THE_CPU = {"placement": "fallback", "fallback_ops": ["aten::lerp.Scalar_out"]}
NO_LSTM = "Could not run 'aten::_thnn_fused_lstm_cell' here"

CARD = matrix_of(
    cell(ADD),
    cell(ADD_BACKWARD),
    cell(ADD_HALF, "mismatch", cases={"mismatch": 2}, detail="expected 2, got 3", hint="Update.", script=SCRIPT),
    cell(LERP, **ON_THE_CPU),
    cell(MM, category="matmul"),
    cell("fallback/lstm/float32/forward", "unsupported", detail=NO_LSTM),
    cell("fallback/gpt/float32/optimizer", **ON_THE_CPU),
    cell("fallback/vit/float32/optimizer", **ON_THE_CPU),
    cell(SPEED, metrics={"samples_per_second": 250}, **ON_THE_CPU),
    device_name="RX 6600",
    evidence="amd-hardware",
    started="2026-02-01",
)
SIMULATED = matrix_of(
    *map(cell, (ADD, ADD_HALF, LERP, "fallback/lstm/float32/forward")),
    cell(MM, "not_applicable", category="matmul"),
    cell(SPEED, metrics={"samples_per_second": 12}),
)
BOTH = [SIMULATED, CARD]


def details(page, expected):
    """The details load after the click, so this waits."""
    page.locator("#details", has_text=expected).wait_for()
    return words(page.locator("#details"))


def rows(page, table):
    return [" ".join(text.split()) for text in page.locator(f"{table} tbody tr").all_inner_texts()]


def test_search_and_filters(open_site):
    page = open_site(BOTH, "#view=ops")
    card, simulated = page.locator("#grid .environment").all_inner_texts()
    assert "AMD hardware\n2026-02-01" in card
    assert "simulated, not AMD hardware" in simulated
    for query, expected in {
        "torch.add": {ADD, ADD_HALF, ADD_BACKWARD},
        "The operator 'aten::lerp.Scalar_out' is not currently supported": {LERP},
        "nothing": set(),
    }.items():
        page.fill("#q", query)
        assert matches(page) == expected
    assert page.is_visible("#no-match")
    page.click("#clear")
    page.check("#differ")
    assert matches(page) == {ADD_HALF, LERP}
    page.select_option("#dtype", "float16")
    assert matches(page) == {ADD_HALF}
    page.click("#clear")
    page.select_option("#category", "matmul")
    assert matches(page) == {MM}


def test_the_overview_states_its_denominator_and_leads_to_the_cells(open_site):
    page = open_site(BOTH)
    page.click("#overview summary")
    card = page.locator("#overview li").first
    assert "Of 9 cells, covering 3 ops: ✓ 7 pass ≠ 1 mismatch" in words(card)
    card.get_by_text("1 mismatch").click()
    assert (matches(page), page.inner_text("#match-count")) == ({ADD_HALF}, "1 of 9 cells match")
    assert page.locator("#grid .environment").count() == 1
    page.select_option("#status", "")
    page.locator("#overview input").last.check()
    assert page.locator("#grid .environment").count() == 2


def test_a_cell_opens_and_its_link_restores_the_view(open_site):
    first = open_site(BOTH, "#view=ops", permissions=["clipboard-read", "clipboard-write"])
    first.select_option("#status", "failing")
    button(first, ADD_HALF).first.click()
    text = details(first, "expected 2, got 3")
    for expected in ("RX 6600 on sim AMD hardware", "2 mismatch", "Known cause and fix Update."):
        assert expected in text
    first.click("#details .copy")
    first.get_by_text("Copied").wait_for()
    assert first.evaluate("navigator.clipboard.readText()").splitlines() == SCRIPT.splitlines()
    first.locator(".elsewhere button").last.click()
    assert "simulated, not AMD hardware" in details(first, "Every case passed")

    second = open_site(BOTH, "#" + first.url.split("#")[1])
    assert "Radeon on sim simulated" in details(second, "Every case passed")
    assert matches(second) >= {ADD_HALF}
    second.get_by_text("This run's own page").click()
    assert "float16" in details(second, "Every case passed")
    assert second.is_visible("#caveat")


def test_models_gaps_and_suites_side_by_side(open_site):
    page = open_site(BOTH)
    page.locator("#views button", has_text="Which models run").click()
    lerp, lstm = rows(page, "#gaps")
    assert re.fullmatch("CPU fallback: aten::lerp.Scalar_out What to do: .* 2 of 3 workloads gpt, vit not seen", lerp)
    assert re.fullmatch(
        "∅ unsupported: aten::_thnn_fused_lstm_cell What to do: .* 1 of 3 workloads lstm not seen", lstm
    )
    assert "lstm float32 ∅ unsupported forward: aten::_thnn_fused_lstm_cell ✓ runs" in rows(page, "#workloads")
    page.click("#workloads .gap:has-text('lstm_cell')")
    assert NO_LSTM in details(page, "Could not run")
    page.locator("#views button", has_text="Throughput").click()
    assert rows(page, "#view") == ["gpt float32 training ✓ pass with CPU fallback 250 samples/s ✓ pass 12 samples/s"]


def test_a_trend_lists_what_changed_and_opens_an_older_result(open_site):
    early = matrix_of(cell(ADD), cell(MM, "crash", detail="It died."), cell(LERP), started="2026-01-01")
    late = matrix_of(cell(ADD, "error"), cell(MM), started="2026-03-01")
    page = open_site([late, early], "#view=trend")
    assert page.locator(".key li").all_inner_texts()[:2] == ["pass: 2 to 1", "failing: 1 to 1"]
    page.get_by_text("Fixes: 1").click()
    button(page, MM).click()
    page.locator(".elsewhere button", has_text="2026-01-01").click()
    assert "crash" in details(page, "It died.")
    page.locator("#views button", has_text="Ops").click()
    assert rows(page, "#grid") == ["add fwd !", "fails. It raises.", "lerp fwd ✓", "mm fwd ✓"]


def test_the_keyboard_is_enough(open_site):
    page = open_site(BOTH, "#view=ops")
    page.keyboard.press("/")
    page.keyboard.type("add")
    page.press("#clear", "Tab")
    for key, cell_id in [("Down", ADD_BACKWARD), ("Up", ADD), ("Right", ADD_HALF)]:
        page.keyboard.press(f"Arrow{key}")
        assert page.get_attribute(":focus", "data-cell") == cell_id
    page.keyboard.press("Enter")
    details(page, "expected 2, got 3")
    page.keyboard.press("Escape")
    assert page.is_hidden("#details")
    assert page.get_attribute(":focus", "data-cell") == ADD_HALF


def test_a_link_reaches_a_late_row_and_column_on_a_phone(open_site, tmp_path):
    dtypes = ["float32", "float16", "bfloat16", "float64", "int64", "bool"]
    cells = [cell(f"ops/nn.functional.op{n:03}/{dtype}/forward") for n in range(200) for dtype in dtypes]
    matrices = [matrix_of(*cells, device_name=f"card {number}") for number in range(5)]
    key = build(matrices, tmp_path / "site")[-1].key
    page = open_site(matrices, f"#cell={cells[900].id}&run={key}", viewport={"width": 375, "height": 700})
    details(page, "card 4")
    head, opened, sheet = (
        page.locator(one).bounding_box() for one in ("#grid thead", "#grid [aria-current]", "#details")
    )
    assert head["y"] + head["height"] <= opened["y"] <= sheet["y"] - opened["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.locator("#grid tbody th").first.bounding_box()["width"] > 90
    page.click("#close")
    page.click("#previous-columns")
    assert page.locator("#grid .environment b").all_inner_texts() == ["card 1", "card 2"]
    while page.get_by_text("nn.functional.op199").count() == 0:
        page.keyboard.press("End")
    assert len(rows(page, "#grid")) == 200


def test_driver_text_stays_text(open_site):
    hostile = "\"'></script><!--<img src=x onerror=console.log(1)>{{ 7 * 7 }}\u2028\\显卡&amp;"
    texts = {"category": hostile, "detail": hostile, "script": hostile, "metrics": {"__proto__": hostile}}
    problems = [Problem(hostile, hostile, "error", hostile, 1)]
    cells = [
        CellKey(suite, hostile, hostile, "forward").cell("error", problems=problems, fallback_ops=[hostile], **texts)
        for suite in ("ops", "models", "__proto__", "trend", hostile)
    ]
    names = {"device_name": hostile, "backend": hostile, "torch": hostile, "versions": {hostile: hostile}}
    page = open_site([matrix_of(*cells, started=started, **names) for started in (hostile, "2026-01-01")])
    page.locator(".finding summary").first.click()
    assert page.locator(".finding-body pre").first.text_content() == hostile
    assert page.locator("img").count() == 0
    for tab in page.locator("#views button").all()[1:-1]:
        tab.click()
        page.locator("#view [data-cell]").first.click()
        details(page, "Reproduce")
        assert page.locator("#details :is(h2, pre)").all_text_contents() == [hostile] * 3
        assert page.locator("img").count() == 0
    page.locator("#views button").last.click()
    assert page.text_content(".trend h2") == f"{hostile} on {hostile}"


def test_it_works_below_a_path_on_a_server(open_url, tmp_path):
    build(BOTH, tmp_path / "project")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}/project/"
        try:
            assert "RX 6600" in details(open_url(f"{root}#cell={ADD_HALF}", root), "expected 2, got 3")
        finally:
            server.shutdown()


def test_stale_links_and_missing_files_are_explained(open_site, tmp_path, complaints):
    page = open_site(BOTH, f"#cell={ADD}&run=gone&view=gone&columns=gone")
    details(page, "no such result")
    shutil.rmtree(tmp_path / "site/runs")
    page.locator("#views button", has_text="Ops").click()
    button(page, MM).first.click()
    details(page, "did not load")
    assert "ERR_FILE_NOT_FOUND" in complaints.pop()


def test_an_empty_matrix_opens(open_site):
    assert open_site([matrix_of()]).inner_text(".headline") == "Nothing was checked."
