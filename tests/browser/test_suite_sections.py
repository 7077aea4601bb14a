"""The sections and charts of the suites other than ops."""

import re

import pytest
from msgspec.structs import replace

from tests.browser.pages import button, cell, details_text, matches, matrix_of, words

MIB = 1024**2
CLEAN = "fallback/gpt/float32/forward"
ADAM = "fallback/optim.Adam.foreach/float32/optimizer"
CRASHED = "fallback/unet/float32/backward"
TRAINING = "fp16/gpt/float16/training"
INFERENCE = "fp16/gpt/float16/inference"
DENORMALS = "fp16/denormals/float16/forward"
LEAK = "memory/gpt/float32/training"
MAX_BATCH = "memory/gpt.max_batch/float32/training"
SPEED = "throughput/gpt/float32/training"
SPEED_HALF = "throughput/gpt/float16/training"
ONNX = "export/gpt.onnx/float32/inference"
GROWTH = {
    "steps": [0, 10, 40],
    "bytes": {
        "device": None,
        "live tensors": [7 * MIB, 8 * MIB, 11 * MIB],
        "host heap": None,
        "host": [900 * MIB] * 3,
    },
    "growth_per_step": {"device": None, "live tensors": MIB / 10, "host heap": None, "host": 0},
}
MATRIX = matrix_of(
    cell(CLEAN, metrics={"fallbacks": [], "fallback_share": 0.0}),
    cell("fallback/unet/float32/forward"),
    cell(
        ADAM,
        placement="fallback",
        metrics={
            "fallbacks": [{"op": "aten::lerp.Scalar_out", "module": "blocks.0", "calls": 8, "seconds": 0.002}],
            "fallback_share": 0.25,
            "workaround": "Pass foreach=False.",
        },
    ),
    cell(CRASHED, "crash", detail="The process died."),
    cell(
        TRAINING,
        "mismatch",
        metrics={"loss": [4, 3, None, 2, float("inf")], "cpu_loss": [4, 3, 2, 1, 0], "max_gradient_error": 0.5},
    ),
    cell(INFERENCE, "mismatch", metrics={"output_error": 0.00002, "first_wrong_module": "blocks.1.norm"}),
    cell(DENORMALS, metrics={"flushes": {"copy": False, "elementwise": False, "matmul": True}}),
    cell(
        LEAK,
        "leak",
        notes=["Sizes were shrunk."],
        metrics={"fixed shapes": GROWTH, "changing shapes": GROWTH, "peak_bytes": 3 * MIB, "emptied_bytes": None},
    ),
    cell(MAX_BATCH, metrics={"largest_batch": 96, "limited_by": "out of memory"}),
    cell(
        SPEED,
        metrics={
            "samples_per_second": 20,
            "quartiles": [10, 30],
            "batch_size": 8,
            "first_step_seconds": 2.5,
            "step_seconds": 0.4,
            "phase_seconds": {"forward": 0.1, "backward": 0.25, "optimizer": 0.05},
            "cpu_speedup": 3.5,
            "variants": {"cudnn.benchmark=1": {"speedup": 1.2, "verdict": "faster"}},
        },
    ),
    cell(SPEED_HALF, metrics={"samples_per_second": 40, "float16_speedup": 0.9, "reference_samples_per_second": 44}),
    cell("throughput/gpt/float16/inference", "crash"),
    cell("throughput/mlp/float32/training", metrics={"samples_per_second": 400_000}),
    cell("throughput/dataloader/float32/inference", metrics={"loaders": {"0 workers": 1000, "2 workers": 3000}}),
    cell(ONNX, metrics={"output_error": 0, "provider": "DmlExecutionProvider", "cpu_nodes": {"Resize": 2}}),
)
READ_AXIS = """(axis, coordinate) => [...axis.querySelectorAll("line")].map(
    (line) => [Number(line.getAttribute(coordinate)), Number(line.nextSibling.textContent.replaceAll(",", ""))])"""


def show(page, suite):
    page.evaluate("view => { location.hash = `view=${view}` }", suite)
    page.wait_for_selector(f'[data-suite="{suite}"] table')


def row_text(page, cell_id):
    show(page, cell_id.partition("/")[0])
    return words(page.locator(".plain tbody", has=button(page, cell_id)))


def chart(page, suite, title):
    show(page, suite)
    return page.locator(f'[data-suite="{suite}"] figure', has=page.locator("figcaption", has_text=title))


def axis_reader(figure, axis):
    """Turns a coordinate into a value the way a reader does: from the labels of the ticks."""
    ticks = figure.locator(f".{axis}-axis").evaluate(READ_AXIS, f"{axis}1")
    (start, low), (end, high) = ticks[0], ticks[-1]
    return lambda place: pytest.approx(low + (float(place) - start) / (end - start) * (high - low), rel=0.01, abs=0.01)


def strokes(figure, style):
    """The unbroken parts of a series, as lists of (step, value)."""
    read_x, read_y = axis_reader(figure, "x"), axis_reader(figure, "y")
    parts = figure.locator(f"g.{style} path").get_attribute("d").split("M")[1:]
    return [[(read_x(x), read_y(y)) for x, y in re.findall(r"([\d.]+),([\d.]+)", part)] for part in parts]


def bar_ends(figure):
    boxes = figure.locator("rect").evaluate_all("bars => bars.map(bar => bar.x.baseVal.value + bar.getBBox().width)")
    return list(map(axis_reader(figure, "x"), boxes))


def with_every_leaf(value, leaf):
    if isinstance(value, dict):
        return {name: with_every_leaf(item, leaf) for name, item in value.items()}
    return [with_every_leaf(item, leaf) for item in value] if isinstance(value, list) else leaf


def test_each_suite_has_a_view_that_an_older_link_reaches_too(open_report):
    page = open_report(MATRIX, "#suite=memory")
    assert page.locator("#grid").count() == 0
    assert "not tested" not in page.inner_text("#legend")
    assert matches(page) == {LEAK, MAX_BATCH}
    assert page.locator("figure:visible").count() == 2


def test_rows_give_the_measurements(open_report):
    page = open_report(MATRIX)
    for cell_id, expected in {
        ADAM: "25% aten::lerp.Scalar_out 8 calls · in blocks.0 · 2 ms Workaround: Pass foreach=False.",
        TRAINING: "inf 0 0.5",
        INFERENCE: "2e-5 blocks.1.norm",
        DENORMALS: "pass flushed to zero in matmul kept in copy, elementwise",
        LEAK: "3 MiB 11 MiB 102 KiB on the host: 0 B not measurable Sizes were shrunk.",
        MAX_BATCH: "96 out of memory",
        SPEED: "20 quartiles 10\u201330 batch of 8 400 ms first: 2.5 s forward: 100 ms backward: 250 ms "
        "optimizer: 50 ms over CPU: 3.5\u00d7 cudnn.benchmark=1: 1.2\u00d7, faster",
        SPEED_HALF: "over float32: 0.9\u00d7 (timed alongside, at 44)",
        ONNX: "0 DmlExecutionProvider Resize: 2",
    }.items():
        assert row_text(page, cell_id).endswith(expected)


def test_clean_fallback_cells_are_folded_until_they_are_asked_for(open_report):
    page = open_report(MATRIX, "#suite=fallback")
    assert page.locator("#tables tbody .code:visible").all_inner_texts()[:2] == ["unet", "optim.Adam.foreach"]
    assert matches(page) == {CRASHED, ADAM}
    assert page.inner_text("#tables summary") == "2 passing cells with no fallback seen"
    page.fill("#q", "gpt")
    assert matches(page) == {CLEAN}
    assert CLEAN in matches(open_report(MATRIX, f"#cell={CLEAN}"))


def test_the_loss_chart_breaks_where_the_loss_is_not_finite(open_report):
    figure = chart(open_report(MATRIX), "fp16", "gpt")
    assert strokes(figure, "solid") == [[(0, 4), (1, 3)], [(3, 2)]]
    assert strokes(figure, "dashed") == [[(0, 4), (1, 3), (2, 2), (3, 1), (4, 0)]]
    assert figure.locator("circle").count() == 1
    assert "not finite at 2 steps, first at step 2" in figure.get_by_role("img").get_attribute("aria-label")
    dashes = figure.locator("g.series path").evaluate_all("all => all.map(p => getComputedStyle(p).strokeDasharray)")
    assert len(set(dashes)) == 2


def test_the_memory_chart_shows_growth_and_tells_unmeasurable_from_flat(open_report):
    figure = chart(open_report(MATRIX), "memory", "fixed shapes")
    assert "(MiB)" in figure.locator(".y-axis").text_content()
    assert strokes(figure, "dashed") == [[(0, 0), (10, 1), (40, 4)]]
    assert strokes(figure, "dash-dotted") == [[(0, 0), (10, 0), (40, 0)]]
    assert strokes(figure, "solid") == []
    assert figure.locator("li").all_inner_texts() == [
        "device: not measurable",
        "live tensors: 102 KiB a step, 4 MiB in all",
        "host heap: not measurable",
        "host: 0 B a step, 0 B in all",
    ]


def test_each_workload_has_bars_on_its_own_scale_that_follow_the_filters(open_report):
    page = open_report(MATRIX)
    figure = chart(page, "throughput", "gpt")
    assert bar_ends(figure) == [20, 40]
    whisker = re.findall(r"[MH]([\d.]+)", figure.locator(".measure path").get_attribute("d"))
    assert list(map(axis_reader(figure, "x"), whisker)) == [10, 30]
    assert "inference, float16: no value" in figure.text_content()
    assert bar_ends(chart(page, "throughput", "mlp")) == [400_000]
    assert bar_ends(chart(page, "throughput", "dataloader")) == [1000, 3000]
    page.select_option("#dtype", "float16")
    assert bar_ends(page.locator('[data-suite="throughput"] figure')) == [40]


def test_details_lay_out_nested_metrics(open_report):
    page = open_report(MATRIX, f"#cell={LEAK}")
    assert "fixed shapes steps 0, 10, 40 bytes device no value live tensors 7 MiB," in details_text(page)
    show(page, "fallback")
    button(page, ADAM).click()
    assert "fallbacks 1 op aten::lerp.Scalar_out module blocks.0 calls 8" in details_text(page)


def test_odd_metrics_break_neither_the_page_nor_a_phone_screen(open_report):
    markup = "</script><img src=x onerror=console.log(1)>" * 5
    oddities = [None, markup, True, 0, -1, 5e-324, 1e299, 1.7e308, float("nan"), [], [None], {"toString": None}]
    cells = list(MATRIX.cells)
    for index, odd in enumerate(oddities):
        for sound in MATRIX.cells:
            for depth, metrics in enumerate([with_every_leaf(sound.metrics, odd), dict.fromkeys(sound.metrics, odd)]):
                cells.append(replace(sound, id=f"{sound.id}{index}.{depth}", metrics=metrics))
    page = open_report(matrix_of(*cells), viewport={"width": 375, "height": 700})
    for suite in ("fallback", "fp16", "throughput", "export", "memory"):
        show(page, suite)
        assert page.locator("[data-cell]").count() == sum(one.suite == suite for one in cells)
        assert page.locator("img").count() == 0
        assert markup in page.text_content("#tables")
        assert not re.search(r"NaN|Infinity|undefined|null|\[object", page.inner_html("#tables"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    button(page, f"{LEAK}{len(oddities) - 1}.0").click()
    assert "toString no value" in details_text(page)
