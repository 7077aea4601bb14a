"""Findings and support say only what was measured, and say the same in every format."""

import csv
import gzip
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_amdgpu.cli import main
from pytest_amdgpu.prediction.profile import directml
from pytest_amdgpu.report import terminal
from pytest_amdgpu.report.headline import headline, ops_in_words
from pytest_amdgpu.report.site.build import build
from pytest_amdgpu.report.wording import caveats
from pytest_amdgpu.results.document import Problem, RunInfo
from pytest_amdgpu.results.false_alarms import with_false_alarms_marked
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.storage import read_matrix
from pytest_amdgpu.results.support import LEVELS, SAYS_NOTHING, count_levels, supports
from tests.browser.pages import cell, matrix_of, saved
from tests.random_matrices import random_matrix
from tests.test_findings import op

SAMPLES = Path(__file__).parent / "samples"
NULL_ADAPTER = SAMPLES / "null-adapter-ops.json"
OURS = {
    *("literal-cuda-device", "instance-norm-unchanged-by-luck", "nan-payload-hash", "mask-treated-as-data"),
    *("empty-output-outside-contract", "fused-attention-cancellation", "batch-norm-mean-rounding"),
    *("forced-attention-last-stride", "argument-leaves-the-cell", "cpu-embedding-bag-frequency"),
    *("cpu-chebyshev-uninitialised", "cpu-dropout-empty-mask"),
}
OWN_FAILURES = """
import pytest
import torch

@pytest.mark.xfail(reason="newer torch no longer raises")
def test_known_to_fail_everywhere():
    with pytest.raises(RuntimeError):
        torch.ones(3).cuda().sum()

def test_with_a_typo():
    torch.ones(3).cuda().summ()

def test_refused():
    torch.ones(3).cuda().neg()
"""


@pytest.fixture(scope="module")
def h200(tmp_path_factory):
    path = tmp_path_factory.mktemp("h200") / "matrix.json"
    path.write_bytes(gzip.decompress((SAMPLES / "h200-ops.json.gz").read_bytes()))
    matrix = read_matrix(path)
    return matrix, findings(matrix)


@pytest.fixture
def said_by(capsys):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run


def wrong_by(name, error, dtype="float32"):
    wrong = op(name, fails="layout: transposed", dtype=dtype)
    return replace(wrong, problems=[replace(wrong.problems[0], max_rel_error=error)])


@pytest.mark.parametrize(
    ("wrong", "severity"),
    [
        (wrong_by("mm", 0.5), "critical"),
        (wrong_by("mm", 0.0), "critical"),  # it was not measured
        (wrong_by("mm", 5e-3), "critical"),
        (wrong_by("mm", 5e-3, "float16"), "low"),
        (wrong_by("mm", 5e-6), "low"),
        (wrong_by("mm", 5e-6, "int64"), "critical"),
        (wrong_by("digamma", 0.5), "high"),
    ],
)
def test_severity_follows_the_error_and_how_common_the_call_is(wrong, severity):
    [finding] = findings(matrix_of(wrong))
    assert (finding.severity, "slightly" in finding.title) == (severity, severity == "low")


def test_the_h200s_rounding_is_not_critical(h200):
    rounding = [f for f in h200[1] if f.origin != "pytorch" and {"nn.RNN", "nn.functional.instance_norm"} & {*f.ops}]
    assert [finding.severity for finding in rounding] == ["low", "low"]


def test_an_older_judge_is_named_and_exactly_its_false_alarms_are_ours(h200):
    matrix, found = h200
    causes = json.loads((SAMPLES / "h200-causes.json").read_text())["causes"]
    ours = {cell_id for finding in found if finding.origin == "tool" for cell_id in finding.cells}
    assert ours == {cell_id for name in OURS for cell_id in causes[name]}
    assert "Judged by pytest-amdgpu 0.1.0, which is older" in caveats(matrix)[-1]
    assert str(supports(matrix)["ones_like"]) == "works"


@pytest.mark.parametrize(
    ("release", "backend", "origin"),
    [("0.1.0", "rocm", "tool"), ("0.2.0", "rocm", "device"), ("0.1.0", "sim", "device")],
)
def test_the_same_signs_from_a_newer_judge_or_other_kernels_are_the_devices(release, backend, origin):
    problem = Problem("opinfo", "", "mismatch", "Wrong shape", 1, code="wrong_shape")
    matrix = matrix_of(cell("ops/ones_like/float32/forward", "mismatch", problems=[problem]), backend=backend)
    [finding] = findings(with_false_alarms_marked(replace(matrix, run=RunInfo(tool_version=release))))
    assert finding.origin == origin


def test_a_users_failing_test_is_the_devices_fault_only_with_evidence(run_pytest, pytester):
    pytester.makepyfile(test_own=OWN_FAILURES)
    result = run_pytest("--amd-as-cuda", "--amd-backend=sim", "--amd-report=amd-report", faults="unsupported@neg")
    result.stdout.fnmatch_lines(
        ["*No bug was found in it. 2 tests fail with no evidence that the device is the cause.*"]
    )
    [finding] = findings(read_matrix(pytester.path / "amd-report"))
    assert finding.ops == ("test_own.py::test_refused",)


def test_one_refused_argument_is_partial_support_in_every_format(said_by, tmp_path):
    matrix = as_far_as_shown(read_matrix(NULL_ADAPTER))
    support = supports(matrix)["nn.functional.avg_pool2d"]
    assert (support.level, "ivisor" in support.sentence) == ("partly", True)
    assert f"ops/nn.functional.avg_pool2d: {support}" in said_by("lookup", "avg_pool2d", NULL_ADAPTER)
    titles = [finding.title for finding in findings(matrix) if "avg_pool2d" in finding.title]
    assert titles == ['avg_pool2d: not supported for some inputs ("Divisor override isn\'t supported for DirectML")']


def test_a_fallback_that_raises_did_not_run_on_the_cpu(said_by):
    matrix = as_far_as_shown(read_matrix(NULL_ADAPTER))
    assert supports(matrix)["nn.LSTM"].level == "unsupported"
    assert not [finding for finding in findings(matrix) if "lstm" in finding.title and finding.status == "pass"]
    said = said_by("lookup", "aten::_thnn_fused_lstm_cell", NULL_ADAPTER)
    assert "not supported on DirectML: it raises" in said
    assert not re.search("CPU fallback( on|:)|On the CPU", said)


@pytest.mark.parametrize(
    "lerp", [op("lerp", placement="fallback", fallback_ops=["aten::lerp.Scalar_out"]), op("lerp", fails="opinfo")]
)
def test_the_advice_for_lerp_says_who_calls_it(lerp):
    assert findings(matrix_of(lerp))[0].advice.startswith("The optimizer calls `lerp` in every step")


def test_an_op_with_one_operand_is_not_told_to_cast_its_operands():
    advice = {f.ops[0]: f.advice for f in findings(matrix_of(op("sum", fails="types: dtype argument")))}
    assert advice == {"sum": "Cast the input with .to() first, and leave dtype= out."}


def test_a_rules_conditions_read_as_one_sentence():
    when = ["other is empty", "out is empty, but not in its last dimension", "self is float32"]
    rule = replace(directml().rules[0], when=when)
    assert rule.condition == " when other is empty, out is empty (but not in its last dimension) and self is float32"


def test_ids_are_short_enough_to_type(h200):
    long_names = [cell(f"models/tests/{'deep/' * 20}test_a.py::test_b[{n}]/any/test", "crash") for n in ("x y", "x-y")]
    ids = [finding.id for finding in (*h200[1], *findings(matrix_of(*long_names)))]
    assert len(set(ids)) == len(ids)
    assert all(re.fullmatch(r"\w[\w.-]{,39}", one) for one in ids)


def test_a_script_from_sim_carries_the_planted_fault(run_pytest, pytester, monkeypatch):
    options = "--amd-backend=sim", "--amd-suite=ops", "--amd-ops=neg", "--amd-dtypes=int64", "--amd-cases=opinfo"
    run_pytest(*options, faults="spoil@neg")
    [finding] = findings(read_matrix(pytester.path / "amd-report"))
    monkeypatch.delenv("PYTEST_AMDGPU_SIM_FAULTS", raising=False)
    ran = subprocess.run([sys.executable, "-c", finding.example.script], capture_output=True, text=True)
    assert (ran.returncode, "AssertionError" in ran.stderr) == (1, True)


def test_a_run_with_workarounds_does_not_hide_the_devices_own_results(tmp_path):
    mended = replace(matrix_of(op("mm")), run=RunInfo(started="2026-02-01", options={"--amd-workarounds": "1 rule"}))
    columns = build([matrix_of(op("mm", fails="opinfo"), started="2026-01-01"), mended], tmp_path / "site")
    found = [(column.supports["mm"].level, "with workarounds" in column.facts) for column in columns]
    assert found == [("fails", False), ("works", True)]


def test_the_random_matrices_reach_every_level():
    found = {one.level for seed in range(18) for one in supports(as_far_as_shown(random_matrix(seed))).values()}
    assert found == set(LEVELS)


@pytest.mark.parametrize("seed", range(18))
def test_every_format_agrees_on_each_ops_support_and_on_the_totals(seed, tmp_path, said_by):
    """The pages are read in browser/test_true_pages.py. Each figure here is read back from what was written."""
    matrix, out = random_matrix(seed), tmp_path / "site"
    [path] = saved(tmp_path, matrix)
    build([matrix], out)
    rows = list(csv.DictReader((out / "matrix.csv").read_text(encoding="utf-8").splitlines()))
    in_csv = {row["name"]: (row["op_support"], row["op_conditions"]) for row in rows}
    assert in_csv == {name: (x.level, x.sentence) for name, x in supports(as_far_as_shown(matrix)).items()}
    for name, (level, conditions) in in_csv.items():
        said = said_by("lookup", name, path)
        assert said.startswith(f"- {name}: {LEVELS[level]} on ")
        assert f"  - ops/{name}: {'. '.join(filter(None, [LEVELS[level], conditions]))}\n" in said

    levels, statuses = Counter(level for level, _ in in_csv.values()), Counter(row["status"] for row in rows)
    [column] = json.loads((out / "index.json").read_text())["columns"]
    assert (column["ops"], column["totals"], column["cells"]) == (levels, statuses, len(rows))
    through = sum(statuses[name] for name in ("pass", "unchecked", "no_known_blocker"))
    sentence = ops_in_words(count_levels(supports(as_far_as_shown(matrix)).values()))
    texts = "\n".join(terminal.summary(matrix, None)), said_by("findings", path), (out / "matrix.md").read_text("utf-8")
    for text in texts:
        assert headline(matrix, findings(matrix)) in text
        is_judged = statuses.keys() - SAYS_NOTHING
        assert (f"{through} of {len(rows)} tests" if is_judged else "Nothing was checked.") in text
        assert sentence in text
    badge = (out / "badge.svg").read_text(encoding="utf-8")
    words, count, total = re.search(r"; ([^;:]+): (\d+) of (\d+) ops", badge).groups()
    assert ({LEVELS[level]: n for level, n in levels.items()}[words], len(in_csv)) == (int(count), int(total))
    assert f"{through or 'none'} of {len(rows)} cells" in badge
