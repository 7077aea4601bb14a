"""The files that `pytest-amdgpu report` writes. What the site does in a browser is tested in browser/."""

import csv
import json
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import pytest
from msgspec.structs import replace

from pytest_amdgpu.cli import main
from pytest_amdgpu.report.wording import EVIDENCE_LABELS
from pytest_amdgpu.results.document import Problem
from pytest_amdgpu.results.summary import CAVEATS
from tests.browser.pages import cell, matrix_of, saved

ADD, MUL = "ops/add/float32/forward", "ops/mul/float32/forward"
GPT = "fallback/gpt/float32/forward"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "site"


@pytest.fixture
def report(tmp_path, out):
    return lambda *matrices, options=(): main(["report", *saved(tmp_path, *matrices), "--out", str(out), *options])


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def text(path):
    return path.read_text(encoding="utf-8")


def columns(out):
    return json.loads(text(out / "index.json"))["columns"]


def csv_rows(out):
    with (out / "matrix.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def badge_texts(out):
    return [node.text for node in ElementTree.parse(out / "badge.svg").iterfind(".//{*}text")]


def test_every_format_has_the_results(report, out):
    blocked = cell(GPT, "unsupported", detail="Could not run 'aten::tril' here")
    cells = [cell(ADD, placement="fallback"), cell(MUL, "not_applicable"), blocked]
    assert report(matrix_of(*cells, evidence="amd-hardware", started="2026-01-02T03:04:05Z")) == 0
    [column] = columns(out)
    assert column["totals"] == {"pass": 1, "unsupported": 1, "not_applicable": 1}
    published = json.loads(text(out / column["runs"][0]["matrix"]))
    jsonschema.validate(published, json.loads(text(out / "matrix.schema.json")))
    assert [one["id"] for one in published["cells"]] == [row["id"] for row in csv_rows(out)] == [ADD, MUL, GPT]
    assert "| AMD hardware | 2026-01-02 | 3 | 1 | 1 | 1 | 1 |" in text(out / "matrix.md")
    assert "| gpt | float32 | ∅ unsupported: aten::tril |" in text(out / "matrix.md")
    assert badge_texts(out) == ["sim on Radeon", "pass: 1 of 3 cells; 1 with CPU fallback; runs on the CPU: 1 of 2 ops"]


def test_a_gap_is_named_once_and_for_what_is_missing(report, out):
    refused = "Could not run 'aten::conv2d' with arguments from the '{}' backend."
    lacking = {"detail": refused.format("CPU"), "placement": "fallback", "fallback_ops": ["aten::conv2d"]}
    autocast = cell("fp16/gpt.autocast/float16/training", "unsupported", detail=refused.format("AutocastPrivateUse1"))
    report(matrix_of(cell(GPT, "unsupported", **lacking), autocast, cell("export/gpt.onnx/float32/inference", "crash")))
    assert text(out / "matrix.md").splitlines()[-2:] == [
        "| gpt | float32 | ∅ unsupported: aten::conv2d |",
        "| gpt | float16 | ∅ unsupported: autocast |",
    ]


def test_the_markdown_leads_with_the_findings(report, out):
    report(matrix_of(cell(ADD, "crash"), cell(MUL)))
    assert re.search(r"passes 1 of 2 tests.*\| high \| add: .*### Totals", text(out / "matrix.md"), re.DOTALL)


IN_MODE = Problem("modes", "inference_mode", "error", "RuntimeError: refused", 1)
NO_LSTM = {"detail": "Could not run 'aten::_thnn_fused_lstm_cell' here"}
TRIED = {"metrics": {"workaround": "Tried."}}


@pytest.mark.parametrize(
    ("status", "fields", "elsewhere", "expected"),
    [
        ("error", {"problems": [IN_MODE]}, {"status": "pass"}, "✓ runs, with a change: Use `torch.no_grad"),
        ("error", {"problems": [IN_MODE]}, {"status": "crash", "detail": "It died"}, "✕ crash: It died"),
        ("error", {"problems": [IN_MODE, Problem("shapes", "fixed", "error", IN_MODE.cause, 1)]}, {}, ".! error"),
        ("unsupported", NO_LSTM | TRIED, {"status": "unsupported", **NO_LSTM}, "✓ runs, with a change: Replace"),
        ("unsupported", NO_LSTM, {}, "∅ unsupported"),
        ("mismatch", {"detail": "Wrong values", **TRIED}, {}, "≠ mismatch"),
    ],
)
def test_a_model_runs_with_a_change_only_if_that_gets_it_past_every_blocker(
    report, out, status, fields, elsewhere, expected
):
    others = [cell("memory/gpt/float32/training", **elsewhere)] if elsewhere else []
    report(matrix_of(cell("fallback/gpt/float32/inference", status, **fields), *others))
    assert re.match(rf"\| gpt \| float32 \| {expected}", text(out / "matrix.md").splitlines()[-1])


def test_no_published_file_has_the_null_adapters_values(report, out):
    wrong = cell(ADD, "mismatch", detail="got 98765", script="98765", metrics={"max_abs_error": 98765})
    report(matrix_of(wrong, backend="directml", device_name="Null AMD Radeon"))
    assert not re.search(rb"98765|Radeon", b"".join(contents(out).values()))
    assert columns(out)[0]["totals"] == {"unchecked": 1}


def test_controls_come_after_the_backends_for_amd(report, out):
    control = matrix_of(cell(ADD), backend="cuda", evidence="other-hardware")
    report(control, matrix_of(cell(ADD), backend="directml", evidence="software"))
    assert [column["environment"]["backend"] for column in columns(out)] == ["directml", "cuda"]


@pytest.mark.parametrize("evidence", CAVEATS)
def test_other_evidence_is_labelled_everywhere_and_has_its_own_column(report, out, evidence):
    other = matrix_of(cell(ADD), evidence=evidence, device_name="AMD Radeon RX 7900 XTX")
    report(other)
    label = EVIDENCE_LABELS[evidence]
    assert re.search("not .*AMD hardware", label)
    assert badge_texts(out)[0] == label
    assert "#1a7f37" not in text(out / "badge.svg")
    assert label in text(out / "matrix.md")
    assert csv_rows(out)[0]["evidence"] == evidence
    report(other, matrix_of(cell(ADD), evidence="amd-hardware", device_name="AMD Radeon RX 7900 XTX"))
    assert [column["label"] for column in columns(out)] == ["AMD hardware", label]
    assert "#1a7f37" in text(out / "badge.svg")


def test_a_prediction_never_passes_or_works_and_has_no_speed(report, out):
    test = cell("models/test_a.py::test_b/float32/forward", metrics={"prediction": "falls back"})
    unknown = cell("models/test_a.py::test_c/float32/forward", metrics={"prediction": "unknown"})
    speed = cell("throughput/gpt/float32/training", metrics={"samples_per_second": 987654})
    report(matrix_of(cell(ADD), test, unknown, speed, evidence="predicted", profile="directml-0.2.5"))
    assert [(row["status"], row["placement"]) for row in csv_rows(out)] == [
        ("no_known_blocker", "unknown"),
        ("no_known_blocker", "fallback"),
        ("unknown", "unknown"),
    ]
    without_code = re.sub(
        rb'(?s)<(style|script type="module")>.*?</(style|script)>', b"", b"".join(contents(out).values())
    )
    assert not re.search(rb"\bworks\b|987654", without_code)
    assert not re.search(r"\bpass", text(out / "matrix.md") + text(out / "badge.svg"))
    assert "directml-0.2.5" in text(out / "matrix.md")


@pytest.mark.parametrize("part", [{"complete": False}, {"shard": "1/2"}])
def test_an_incomplete_run_is_refused_unless_asked_for_and_then_marked(report, out, capsys, part):
    matrix = matrix_of(cell(ADD), evidence="amd-hardware", **part)
    assert report(matrix) == 4
    assert "--allow-incomplete" in capsys.readouterr().err
    assert not out.exists()
    assert report(matrix, options=["--allow-incomplete"]) == 0
    for path in (out / "index.html", out / "matrix.md", out / "badge.svg", *out.glob("runs/*/matrix.html")):
        assert re.search("; incomplete|Incomplete run", text(path))
    assert csv_rows(out)[0]["complete"] == "false"


def test_a_column_has_each_cells_newest_measurement(report, out):
    late = matrix_of(cell(ADD), cell(MUL, "not_run"), started="2026-01-01T23:00:00-05:00")
    early = matrix_of(cell(ADD, "error"), cell(MUL, "crash"), cell(GPT), started="2026-01-02T01:00:00+00:00")
    report(late, early, early, matrix_of(cell(ADD), driver="newer"), options=["--allow-incomplete"])
    first, second = columns(out)
    assert (first["totals"], len(first["runs"]), len(second["runs"])) == ({"pass": 2, "crash": 1}, 2, 1)


def test_driver_text_stays_text(report, out):
    hostile = '=cmd|"x"!A1;+1 </text><script>alert(1)</script> [a](http://b) | `c` @d\n# e\x00\x0b\uffff'
    report(
        matrix_of(cell(f"models/{hostile.replace('/', '')}/-1/forward", "error", detail=hostile), device_name=hostile)
    )
    [row] = csv_rows(out)
    assert not any(re.search(r"(^|;)\s*[-=+@]", value) for value in row.values())
    assert badge_texts(out)[1].startswith('sim on =cmd|"x"!A1;+1 </text><script>')
    markdown = text(out / "matrix.md")
    assert not re.search(r"<|(?<!\\)[\[`]|://|@d|\n# e", markdown)
    assert [len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines()[-3:]] == [4, 4, 4]
    assert "<script>alert" not in text(out / "index.html")


def test_a_rebuild_keeps_the_earlier_runs_once_each(report, out, capsys):
    first = matrix_of(cell(ADD, "error", detail="in /home/ada/x.py"), device_name="first", complete=False)
    report(first, options=["--allow-incomplete"])
    before = contents(out / "runs")
    assert report(matrix_of(cell(ADD), device_name="second")) == 0
    assert "Kept 1 run" in capsys.readouterr().out
    report(first, options=["--allow-incomplete"])
    assert contents(out / "runs").items() > before.items()
    assert [len(column["runs"]) for column in json.loads(text(out / "index.json"))["columns"]] == [1, 1]


def test_a_run_that_was_updated_stays_newer_than_its_earlier_self(report, out):
    old, new = (matrix_of(cell(ADD, status), started="2026-01-01") for status in ("error", "pass"))
    report(replace(new, run=replace(new.run, seconds=2.0)))
    report(old)
    assert json.loads(text(out / "index.json"))["columns"][0]["totals"] == {"pass": 1}


def test_an_earlier_run_that_cannot_be_read_is_not_dropped(report, out, capsys):
    report(matrix_of(cell(ADD)))
    [path] = out.glob("runs/*/matrix.json")
    path.write_bytes(path.read_bytes().replace(b'"format_version":1', b'"format_version":99'))
    before = contents(out)
    assert report(matrix_of(cell(MUL))) == 4
    assert f"move {path.parent} away" in capsys.readouterr().err
    assert contents(out) == before


def test_a_rebuild_removes_only_its_own_stale_files(report, out):
    report(matrix_of(cell(ADD), device_name="first"))
    shutil.rmtree(next(out.glob("runs/*")))
    (out / "CNAME").write_text("mine")
    (out / "badges/mine.svg").write_text("mine")
    report(matrix_of(cell(ADD), device_name="second"))
    files = contents(out)
    assert files["CNAME"] == files["badges/mine.svg"] == b"mine"
    assert not [path for path in out.rglob("*") if "first" in path.name]


def test_a_site_can_be_rebuilt_from_its_own_runs(report, out):
    report(matrix_of(cell(ADD, "error", detail="in /home/ada/x.py")), matrix_of(cell(MUL), started="2026-01-01"))
    before = contents(out)
    assert main(["report", str(out / "runs/*/matrix.json"), "--out", str(out)]) == 0
    after = contents(out)
    assert sorted(after.pop("matrix.csv").splitlines()) == sorted(before.pop("matrix.csv").splitlines())
    assert after == before


def test_a_failed_build_changes_nothing(report, out, tmp_path, capsys):
    report(matrix_of(cell(ADD)))
    before = contents(out)
    assert main(["report", *saved(tmp_path, matrix_of(cell(MUL))), str(tmp_path / "gone.json"), "--out", str(out)]) == 4
    assert "gone.json" in capsys.readouterr().err
    assert contents(out) == before


@pytest.mark.parametrize("name", ["site", "site/index.html"])
def test_somebody_elses_file_is_not_overwritten(report, tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert report(matrix_of(cell(ADD))) == 4
    assert str(tmp_path / name) in capsys.readouterr().err
    assert text(tmp_path / name) == "mine"


def test_it_needs_neither_torch_nor_pytest(tmp_path, out):
    program = "import sys; sys.modules.update(torch=None, pytest=None); from pytest_amdgpu.cli import main; main()"
    subprocess.run([sys.executable, "-c", program, "report", *saved(tmp_path, matrix_of()), "--out", out], check=True)
    assert (out / "index.html").exists()
