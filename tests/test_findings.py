"""Findings: one for each fault, from a saved matrix."""

import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks.detection import pair_scores
from pytest_amdgpu.cli import main
from pytest_amdgpu.report.headline import headline
from pytest_amdgpu.results.document import FAILING, CellKey, Problem
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.findings.kernels import model_roles
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.results.storage import read_matrix
from pytest_amdgpu.results.support import works_except
from pytest_amdgpu.suites.workloads.table import WORKLOADS
from tests.browser.pages import cell, matrix_of, saved
from tools.update_kernels import roles_reached

SAMPLES = Path(__file__).parent / "samples"
SAME_MESSAGE = "RuntimeError: The parameter is incorrect."


@pytest.fixture(scope="module")
def h200_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("h200") / "matrix.json"
    path.write_bytes(gzip.decompress((SAMPLES / "h200-ops.json.gz").read_bytes()))
    return path


@pytest.fixture(scope="module")
def h200(h200_file):
    return read_matrix(h200_file)


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = main(["findings", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def op(name, *kernels, fails="", status="mismatch", cause="Wrong values", dtype="float32", phase="forward", **fields):
    """`fails` is `family` or `family: kind`."""
    family, _, kind = fails.partition(": ")
    code = {"mismatch": "wrong_values", "error": "raised", "crash": "process_died"}.get(status, status)
    problems = [Problem(family, kind, status, cause, 4, code=code, decides=True)] if fails else []
    families = {"opinfo": {"pass": 4}} | ({family: {status: 4}} if fails else {})
    cases = {"pass": 40, status: 4} if kind else {status: 4} if fails else {"pass": 40}
    found = {"problems": problems, "families": families, "cases": cases, "detail": cause if fails else ""}
    aten_ops = [f"aten::{kernel}" for kernel in kernels or [name]]
    return cell(f"ops/{name}/{dtype}/{phase}", status if fails else "pass", aten_ops=aten_ops, **found | fields)


def groups(*cells, **environment):
    return {finding.id: set(finding.ops) for finding in findings(matrix_of(*cells, **environment))}


def test_the_h200s_cells_are_grouped_as_their_causes_are(h200):
    found = findings(h200)
    causes = json.loads((SAMPLES / "h200-causes.json").read_text())["causes"].values()
    failing = {one.id for one in h200.cells if one.status in FAILING}
    assert len(found) <= 60
    assert min(pair_scores((finding.cells for finding in found), causes, failing)) >= 0.9
    assert failing <= {cell_id for finding in found for cell_id in finding.cells}


def test_the_h200s_wrong_gradient_leads_pytorchs_faults_and_every_refusal_follows(h200):
    found = findings(h200)
    first = next(finding for finding in found if finding.origin == "pytorch")
    assert (first.title, first.severity) == ("avg_pool2d: wrong gradients for channels-last input", "critical")
    assert "permute(0, 3, 1, 2)" in first.example.script
    assert first.advice == "Call .contiguous() on the op's inputs. It is fixed in torch 2.14."
    order = [(finding.status == "unsupported", finding.origin) for finding in found if finding.origin != "tool"]
    assert order == sorted(order)


def test_ids_depend_on_neither_the_order_of_cells_nor_the_dtypes_that_were_run(h200):
    whole = findings(h200)
    assert findings(replace(h200, cells=random.Random(0).sample(h200.cells, len(h200.cells)))) == whole
    narrow = findings(replace(h200, cells=[one for one in h200.cells if one.dtype == "float32"]))
    assert {finding.id for finding in narrow} <= {finding.id for finding in whole}


def test_one_kernel_is_one_finding_across_ops_dtypes_and_phases():
    cells = [op("relu"), op("t")]
    for dtype in ("float32", "float16"):
        cells.append(op("mm", fails="layout: transposed", dtype=dtype))
        cells.append(op("nn.functional.linear", "t", "mm", "add", fails="opinfo", dtype=dtype))
        cells.append(op("mm", "t", "mm", fails="opinfo", dtype=dtype, phase="backward"))
    [finding] = findings(matrix_of(*cells))
    assert (finding.id, finding.title, len(finding.cells)) == (
        "mm-wrong-layout",
        "mm: wrong values for transposed input",
        6,
    )
    assert {"gpt", "matmul"} <= set(finding.models)


@pytest.mark.parametrize(
    ("status", "cause"), [("mismatch", "Wrong values"), ("error", SAME_MESSAGE), ("crash", "SIGSEGV")]
)
@pytest.mark.parametrize("fails", ["opinfo", "shapes: empty"])
def test_the_same_message_does_not_make_two_kernels_one_finding(status, cause, fails):
    names = ["sin", "cos", "tan", "mm", "bmm", "addmm", "exp", "log"]
    found = groups(*(op(name, fails=fails, status=status, cause=cause) for name in names))
    assert sorted(map(sorted, found.values())) == [[name] for name in sorted(names)]


def test_a_refusal_that_names_its_kernel_is_put_down_to_that_one():
    refused = {"fails": "opinfo", "status": "unsupported", "cause": "Could not run …"}
    cells = [
        op(name, "zeros", kernel, **refused, detail=f"Could not run 'aten::{kernel}' with arguments")
        for name, kernel in (("nn.GRU", "gru_cell"), ("nn.LSTM", "lstm_cell"))
    ]
    assert groups(*cells) == {"gru_cell-missing": {"nn.GRU"}, "lstm_cell-missing": {"nn.LSTM"}}


def test_two_triggers_in_one_kernel_are_two_findings():
    both = op("sin", fails="values: NaN")
    both = replace(
        both, problems=[*both.problems, Problem("layout", "stepped", "mismatch", "", 1, code="wrong_values")]
    )
    assert list(groups(both)) == ["sin-wrong-layout", "sin-wrong-values"]


def test_a_form_that_a_dozen_kernels_get_wrong_is_one_finding():
    [ops] = groups(*(op(f"op{number}", fails="forms: out= to be resized") for number in range(12))).values()
    assert len(ops) == 12


def test_a_backends_known_error_is_one_finding_with_its_advice_in_ops_and_models():
    refusal = {"status": "error", "cause": "RuntimeError: Cannot set version_counter for inference tensor"}
    model = replace(
        op("gpt", fails="modes: inference_mode", **refusal), suite="fallback", id="fallback/gpt/float32/forward"
    )
    [finding] = findings(matrix_of(op("view", fails="modes: inference_mode", **refusal), model))
    assert (finding.id, finding.models, len(finding.cells)) == ("directml-inference-mode", ("gpt",), 2)
    assert "no_grad" in finding.advice


def test_a_model_joins_the_finding_of_the_op_that_it_names():
    wrong_ops = [{"op": "aten::gelu", "module": "", "phase": "forward"}]
    model = cell("models/test_a.py::test/any/test", "mismatch", metrics={"wrong_ops": wrong_ops})
    others = [cell(f"models/test_a.py::test_{name}/any/test", "error", detail="KeyError: 1") for name in "bcd"]
    found = groups(op("nn.functional.gelu", "gelu", fails="opinfo"), model, *others)
    assert found["gelu-wrong"] == {"nn.functional.gelu", "test_a.py::test"}
    assert len(found) == 4


def test_severity_runs_from_silent_wrong_values_to_gaps():
    cells = [
        op("a", fails="opinfo", status="unsupported", cause="No kernel"),
        op("b", fails="shapes: empty", status="crash", cause="SIGSEGV"),
        op("c", fails="forms: out= into a view"),
        op("lerp", placement="fallback", fallback_ops=["aten::lerp.Scalar_out"]),
        op("e", fails="opinfo", status="error", cause=SAME_MESSAGE),
        op("f", fails="opinfo", status="crash", cause="SIGSEGV"),
        op("mm", fails="layout: channels-last"),
        op("digamma", fails="layout: channels-last"),
    ]
    found = findings(matrix_of(*cells))
    assert [(finding.ops[0], finding.severity) for finding in found] == [
        *[("mm", "critical"), ("digamma", "high"), ("f", "high"), ("e", "medium"), ("lerp", "medium")],
        *[("c", "low"), ("b", "low"), ("a", "gap")],
    ]
    assert "foreach=False" in found[4].advice
    assert headline(matrix_of(*cells), found) == (
        "The device passes 1 of 8 tests. 6 bugs were found in it, of which 1 gives wrong results in common calls and "
        "2 crash or hang. The results also show 1 unsupported feature and 1 kernel that runs on the CPU."
    )


def test_an_adapter_that_computes_nothing_yields_no_finding_about_values():
    cells = [
        op("sin", fails="opinfo"),
        op("inv", fails="opinfo", status="error", cause="The matrix is singular"),
        op("polar", fails="opinfo", status="crash", cause="Invalid or unsupported data type ComplexFloat"),
    ]
    assert list(groups(*cells, backend="directml", device_name="Null AMD Radeon", computes_nothing=True)) == [
        "directml-dtype"
    ]
    assert len(groups(*cells, backend="directml", device_name="AMD Radeon RX 6800")) == 3


def test_the_sample_that_fails_is_told_from_those_that_pass():
    def sample(status, *conditions):
        return Outcome(status=status, family="opinfo", code="wrong_shape", conditions=list(conditions))

    cases = [sample("pass", "dim set", "keepdim=False"), *[sample("mismatch", "dim set", "keepdim=True")] * 2]
    cases += [sample("pass", "dim set", "keepdim=False")]
    measured = to_cell(CellKey("ops", "amax", "float32", "forward"), cases)
    [finding] = findings(matrix_of(measured))
    assert (finding.title, works_except(measured)) == ("amax: wrong shape with keepdim=True", ["keepdim=True"])
    broken = to_cell(CellKey("ops", "amax", "float32", "forward"), cases[1:3])
    assert (findings(matrix_of(broken))[0].title, works_except(broken)) == ("amax: wrong shape", [])


def test_the_table_of_models_kernels_is_current():
    assert list(model_roles()) == list(WORKLOADS)
    for name in ("mnist", "gpt"):
        assert {"addmm", "_log_softmax"} <= set(roles_reached(name)) & model_roles()[name]


def test_json_has_the_contracts_fields_and_needs_no_torch(h200_file):
    code = "import sys; sys.modules['torch'] = None; from pytest_amdgpu.cli import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run(
        [sys.executable, "-c", code, "findings", h200_file, "--json"], capture_output=True, check=True
    )
    listed = json.loads(done.stdout)["findings"]
    assert all({"id", "title", "severity", "origin", "ops", "cells"} <= finding.keys() for finding in listed)
    assert len({finding["id"] for finding in listed}) == len(listed) > 30


def test_against_leaves_what_the_other_device_does_not_share(command, tmp_path):
    shared = op("sin", fails="opinfo")
    ours = matrix_of(shared, op("cos", fails="opinfo"), op("tan", fails="opinfo"), op("exp", fails="opinfo"))
    theirs = matrix_of(shared, op("cos"), op("exp", fails="shapes: empty"), device_name="Other")
    first, second = saved(tmp_path, ours, theirs)
    listed = json.loads(command(first, "--against", second, "--json")[1])["findings"]
    assert {finding["id"] for finding in listed} == {"cos-wrong", "tan-wrong", "exp-wrong"}
    text = command(first, "--against", second)[1]
    assert "Left out: 1 finding" in text
    assert text.count("it did not measure these cells") == 1


def test_a_bug_report_is_whole_and_names_its_tracker(command, h200_file, tmp_path):
    status, text = command(h200_file, "--issue", "avg-pool-channels-last-padding")
    assert status == 0
    for part in ("pytorch/issues/188344", "torch: 2.11.0+cu130", "avg_pool2d(x0", "expected -0.25", "Not AMD hardware"):
        assert part in text
    compile(text.split("```python\n")[1].split("\n```")[0], "script", "exec")
    hostile = op("sin", fails="opinfo", status="error", cause="```\n# @someone /home/alice/x.py", script="s = '```'")
    [path] = saved(tmp_path, matrix_of(hostile, backend="directml", evidence="amd-hardware"))
    text = command(path, "--issue", "sin-error")[1]
    assert ("microsoft/DirectML" in text, "alice" in text, text.count("````")) == (True, False, 4)


def test_an_unknown_id_and_a_wrong_file_get_a_clear_error(command, h200_file, tmp_path):
    status, text = command(h200_file, "--issue", "aminmax-keepdin")
    assert (status, "Did you mean 'aminmax-keepdim'" in text) == (4, True)
    for path in (SAMPLES / "baseline-v1.json", SAMPLES / "h200-ops.json.gz", tmp_path / "missing.json"):
        status, text = command(path)
        assert (status, text.startswith("ERROR: "), path.name in text) == (4, True, True)
    status, text = command(h200_file, "--against", *saved(tmp_path, matrix_of(op("nothing"))))
    assert (status, "no cell in common" in text) == (4, True)
