"""matrix.html as a reader uses it."""

import pytest

from pytest_amdgpu.results.document import CellKey, Problem
from tests.browser.pages import button, cell, details_text, matches, matrix_of, words

ADD = "ops/add/float32/forward"
ADD_BACKWARD = "ops/add/float32/backward"
ADD_HALF = "ops/add/float16/forward"
ADDMM = "ops/addmm/float32/forward"
LERP = "ops/lerp/float32/forward"
RELU = "ops/nn.functional.relu/float32/forward"
RELU_HALF = "ops/nn.functional.relu/float16/forward"
RESNET = "custom/resnet18/float16/training"
OPS = "#view=ops"
SCRIPT = "import torch\n\nprint(torch.empty(0) + 1)\n"
BAD_PARAMETER = Problem("shapes", "empty", "error", "The parameter is incorrect.", 2)


MATRIX = matrix_of(
    cell(ADD, aten_ops=["aten::add.Tensor"]),
    cell(ADD_BACKWARD),
    cell(
        ADD_HALF,
        "error",
        placement="device",
        aten_ops=["aten::add.out"],
        cases={"pass": 9, "error": 2},
        families={"opinfo": {"pass": 9}, "shapes": {"error": 2}},
        problems=[BAD_PARAMETER],
        detail="first line\n  second line",
        notes=["crashed once"],
        metrics={"max_abs_error": 0.123456, "max_rel_error": float("inf"), "wrong_elements": 0},
        script=SCRIPT,
    ),
    cell(ADDMM, "error", category="linalg", families={"opinfo": {"error": 9}}, problems=[BAD_PARAMETER]),
    cell(LERP, placement="fallback", fallback_ops=["aten::lerp.Scalar_out"]),
    cell(RELU, aten_ops=["aten::clamp_min"]),
    cell(RELU_HALF, "unsupported"),
    cell(RESNET, "mismatch", detail="loss diverged\nat step 12"),
)


def focused_cell(page):
    return page.locator(":focus").get_attribute("data-cell")


def test_grid_has_only_the_measured_dtypes_and_says_what_each_op_lacks(open_report):
    page = open_report(MATRIX, OPS)
    assert page.locator(".dtypes th").all_inner_texts() == ["f32", "f16"]
    *_, marks, support = page.locator("#grid tbody tr").all()
    assert marks.locator("td").all_inner_texts() == ["✓", "∅"]
    assert words(support) == "partly supported. It is refused in float16."


def test_partial_failures_and_fallbacks_look_different(open_report):
    def style(cell_id, name, pseudo_element=None):
        script = "(mark, [name, pseudo]) => getComputedStyle(mark, pseudo)[name]"
        return button(page, cell_id).locator(".mark").evaluate(script, [name, pseudo_element])

    page = open_report(MATRIX, OPS)
    assert style(ADD_HALF, "backgroundColor") != style(ADDMM, "backgroundColor")
    assert style(LERP, "backgroundImage", "::after") != style(ADD, "backgroundImage", "::after")


def test_search_takes_any_name_of_an_op(open_report):
    page = open_report(MATRIX, OPS)
    expected = {
        "ADDM": {ADDMM},
        " torch.nn.functional.relu ": {RELU, RELU_HALF},
        "F.relu(x)": {RELU, RELU_HALF},
        "torch.Tensor.lerp": {LERP},
        "aten::add": {ADD, ADD_BACKWARD, ADD_HALF},
        "aten::add.out": {ADD_HALF},
        "aten::clam": {RELU},
        "clamp_min": {RELU},
        "torch.ops.aten.clamp_min.default": {RELU},
        "UserWarning: The operator 'aten::lerp.Scalar_out' is not currently supported on the DML backend": {LERP},
        "Could not run aten::lerp.Tensor.": {LERP},
        "[nothing": set(),
    }
    for query, cell_ids in expected.items():
        page.fill("#q", query)
        assert matches(page) == cell_ids, query
        assert page.is_visible("#no-match") == (not cell_ids)


def test_the_exact_name_comes_first(open_report):
    page = open_report(matrix_of(cell(ADDMM), cell("ops/mm/float32/forward")), "#q=torch.mm")
    assert page.locator("#grid tbody th .code").all_inner_texts() == ["mm", "addmm"]


def test_filters_combine_and_clear(open_report):
    page = open_report(MATRIX, OPS)
    page.select_option("#status", "failing")
    assert matches(page) == {ADD_HALF, ADDMM}
    page.select_option("#dtype", "float16")
    assert page.inner_text("#match-count") == "2 of 8 cells match"
    assert page.locator(".dtypes th").all_inner_texts() == ["f16"]
    page.select_option("#status", "partial")
    assert matches(page) == {ADD_HALF}
    assert page.inner_text("#match-count") == "1 of 8 cells match"
    page.click("#clear")
    page.select_option("#status", "broken")
    assert matches(page) == {ADDMM}
    page.click("#clear")
    page.check("#fallback")
    assert matches(page) == {LERP}
    page.uncheck("#fallback")
    page.select_option("#category", "linalg")
    assert matches(page) == {ADDMM}
    page.click("#clear")
    page.select_option("#support", "cpu")
    assert matches(page) == {LERP}


def test_findings_and_totals_lead_to_the_cells_they_count(open_report):
    page = open_report(MATRIX, "#view=findings&q=add")
    page.locator(".finding summary", has_text="add:").click()
    page.click(".finding a.shortcut")
    assert matches(page) == {ADD_HALF}
    assert page.inner_text("#active-finding").startswith("add:")
    page.click("#overview summary")
    page.locator("#overview a", has_text="mismatch").click()
    assert matches(page) == {RESNET}


def test_details_tell_everything_about_a_cell(open_report):
    page = open_report(MATRIX, OPS)
    button(page, ADD_HALF).click()
    for expected in (
        "works, except: shapes: empty",
        "no CPU fallback was seen",
        "opinfo ✓ 9 pass shapes ! 2 error",
        "error in 2 cases The parameter is incorrect.",
        "crashed once",
        "aten::add.out",
        "max_abs_error 0.1235 max_rel_error inf wrong_elements 0",
        "repro/ops-add-float16-forward.py",
    ):
        assert expected in details_text(page)
    assert page.inner_text("pre.detail") == "first line\n  second line"
    assert 0 <= page.locator("#details").bounding_box()["y"] < 400, "the panel should scroll into view"

    button(page, LERP).click()
    assert "Ops that fall back to the CPU aten::lerp.Scalar_out" in details_text(page)
    assert "works, except" not in details_text(page)


def test_the_script_can_be_copied(open_report):
    page = open_report(MATRIX, f"#cell={ADD_HALF}", permissions=["clipboard-read", "clipboard-write"])
    page.click("#details .copy")
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()").splitlines() == SCRIPT.splitlines()


def test_without_a_clipboard_the_script_is_selected(open_report):
    page = open_report(MATRIX, f"#cell={ADD_HALF}")
    page.evaluate("delete Navigator.prototype.clipboard")
    page.click("#details .copy")
    assert page.evaluate("getSelection().toString()").strip() == SCRIPT.strip()


def test_other_suites_get_a_table_with_the_same_details(open_report):
    page = open_report(MATRIX, OPS)
    page.locator("#views button", has_text="custom").click()
    assert " ".join(page.inner_text(".plain tbody").split()) == "resnet18 float16 training ≠ mismatch loss diverged"
    button(page, RESNET).press("Enter")
    assert "at step 12" in details_text(page)


def test_a_link_restores_the_view(open_report):
    first = open_report(MATRIX, OPS)
    first.fill("#q", "aten::add & more")
    first.select_option("#status", "error")
    button(first, ADD_HALF).click()

    second = open_report(MATRIX, "#" + first.url.split("#")[1])
    assert second.input_value("#q") == "aten::add & more"
    assert matches(second) == {ADD_HALF}
    assert "works, except" in details_text(second)


def test_back_undoes_one_step(open_report):
    page = open_report(MATRIX, OPS)
    page.locator("#q").press_sequentially("lerp")
    button(page, LERP).click()
    page.go_back()
    page.locator("#details").wait_for(state="hidden")
    assert matches(page) == {LERP}
    page.go_back()
    page.locator("#clear").wait_for(state="hidden")
    assert page.input_value("#q") == ""


def test_a_link_from_another_run_says_what_is_missing(open_report):
    page = open_report(MATRIX, "#finding=0123&cell=ops/gone%E0/float32/forward")
    assert "no such result" in details_text(page)
    assert "no such finding" in page.inner_text("#active-finding")


def test_the_keyboard_is_enough(open_report):
    page = open_report(MATRIX, OPS)
    page.keyboard.press("/")
    page.keyboard.type("a")
    assert page.input_value("#q") == "a"
    page.locator("#clear").press("Tab")
    assert focused_cell(page) == ADD
    for key, cell_id in [("Down", ADD_BACKWARD), ("Up", ADD), ("Right", ADD_HALF), ("Down", RELU_HALF), ("Left", RELU)]:
        page.keyboard.press(f"Arrow{key}")
        assert focused_cell(page) == cell_id
    page.keyboard.press("Enter")
    assert "aten::clamp_min" in details_text(page)
    page.keyboard.press("Escape")
    assert page.is_hidden("#details")
    assert focused_cell(page) == RELU


@pytest.mark.parametrize("suite", ["ops", "__proto__"])
def test_driver_text_stays_text(open_report, suite):
    hostile = "\"'></script><!--<img src=x onerror=console.log(1)>{{ 7 * 7 }}\u2028\x00显卡&amp;"
    subject = CellKey(suite, hostile, "float32", "forward").cell(
        "error",
        category=hostile,
        families={hostile: {"error": 1}},
        problems=[Problem(hostile, hostile, "error", hostile, 1)],
        aten_ops=[hostile],
        detail=hostile,
        notes=[hostile],
        metrics={hostile: hostile},
        script=hostile,
    )
    page = open_report(matrix_of(subject, device_name=hostile))
    page.click(".finding summary")
    page.click(".finding a")
    assert page.locator("img").count() == 0
    page.click("[data-cell]")
    page.reload()
    assert page.locator("img").count() == 0
    assert hostile.replace("\x00", "\ufffd") in page.text_content("h1")
    assert page.locator("#details :is(h2, pre)").all_text_contents() == [hostile] * 3


def test_a_link_into_a_long_grid_works_on_a_phone(open_report):
    names = [f"nn.functional.binary_cross_entropy_with_logits{index:03}" for index in range(60)]
    dtypes = ["float32", "float16", "bfloat16", "float64", "int64", "bool"]
    ids = [f"ops/{name}/{dtype}/{phase}" for name in names for dtype in dtypes for phase in ("forward", "backward")]
    target = ids[len(ids) // 2]
    matrix = matrix_of(*(cell(cell_id, detail="x" * 500) for cell_id in ids), cell(RESNET))
    page = open_report(matrix, f"#cell={target}", viewport={"width": 375, "height": 700})

    head, opened, sheet, caveat = (
        page.locator(selector).bounding_box()
        for selector in ("#grid thead", "#grid [aria-current]", "#details", "#grid .evidence")
    )
    assert head["y"] == pytest.approx(0, abs=1)
    assert head["height"] <= opened["y"] <= sheet["y"] - opened["height"]
    assert 0 < caveat["y"] < 700
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_the_page_follows_the_colour_scheme(open_report):
    page = open_report(MATRIX, color_scheme="light")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_an_empty_matrix_opens(open_report):
    assert open_report(matrix_of()).inner_text(".headline") == "Nothing was checked."


def test_pytorchs_own_faults_stand_apart(open_report):
    known = Problem(
        "layout", "channels-last", "mismatch", "Wrong values", 1, "pytorch", "avg-pool-channels-last-padding"
    )
    pool = cell("ops/nn.functional.avg_pool2d/float32/backward", "mismatch", problems=[known])
    page = open_report(matrix_of(pool, cell("ops/add/float32/forward", "error", problems=[BAD_PARAMETER])))
    assert "PyTorch's own" in words(page.locator(".worst .finding", has_text="avg_pool2d"))
    page.fill("#q", "float32")
    own, known_faults = page.locator(".finding-group").all_inner_texts()
    assert "avg_pool2d" in known_faults
    assert "avg_pool2d" not in own
    page.locator("#views button", has_text="Ops").click()
    page.select_option("#status", "pytorch")
    page.wait_for_selector("#match-count:has-text('1 of 2')")
    page.click(f"[data-cell='{pool.id}']")
    assert page.get_attribute("#details a", "href").endswith("/188344")
