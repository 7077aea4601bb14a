"""What becomes of PyTorch's known faults: in saved matrices, at the gate, in reports and in whole runs."""

import gzip
import json
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_amdgpu.report import finding_text, github, terminal
from pytest_amdgpu.report.gate import GateReport
from pytest_amdgpu.results.baseline import Baseline, Entry, Origin, read_baseline, updated, write_baseline
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.diff import compare
from pytest_amdgpu.results.document import FAILING, CellKey
from pytest_amdgpu.results.gate import Gate
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES
from pytest_amdgpu.results.merge import merge
from pytest_amdgpu.results.origins import fault_ids
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.results.storage import encode
from pytest_amdgpu.results.storage import read_matrix as read_saved

pytestmark = pytest.mark.end_to_end

TESTS = Path(__file__).parent
CELLS_OF_CAUSE = json.loads((TESTS / "samples/h200-causes.json").read_text())["causes"]
FALSE_ALARMS = {
    *("literal-cuda-device", "instance-norm-unchanged-by-luck", "nan-payload-hash", "mask-treated-as-data"),
    *("empty-output-outside-contract", "fused-attention-cancellation", "batch-norm-mean-rounding"),
    *("cpu-embedding-bag-frequency", "cpu-chebyshev-uninitialised", "cpu-dropout-empty-mask"),
    *("scan-in-own-dtype", "cudnn-rnn-float32-accuracy"),
}
SHARED_CELLS = {
    "instance-norm-unchanged-by-luck": lambda problem: problem.cause == "Changes an input",
    **dict.fromkeys(
        ("fused-attention-cancellation", "batch-norm-mean-rounding", "cudnn-rnn-float32-accuracy"),
        lambda problem: problem.status == "mismatch",
    ),
}
"""Which problems are the false alarm's, in cells that also meet a fault of PyTorch's."""


@pytest.fixture
def h200(tmp_path):
    def read(witnessed=None, **environment):
        saved = json.loads(gzip.decompress((TESTS / "samples/h200-ops.json.gz").read_bytes()))
        saved["environment"].update(environment)
        (tmp_path / "matrix.json").write_text(json.dumps(saved | ({"witnessed": True} if witnessed else {})))
        return read_saved(tmp_path)

    return read


def labels(matrix):
    return {fault_id for cell in matrix.cells for fault_id in fault_ids(cell)}


def test_the_table_names_real_ops():
    assert {op for fault in KNOWN_ISSUES.values() for op in fault.ops + fault.related_ops} <= catalogue().keys()


def test_every_failure_on_the_h200_is_labelled_or_was_a_false_alarm(h200):
    matrix = h200()
    for cell in matrix.cells:
        causes = {cause for cause, cells in CELLS_OF_CAUSE.items() if cell.id in cells}
        assert set(fault_ids(cell)) == causes & KNOWN_ISSUES.keys(), cell.id
        for problem in cell.problems:
            is_false_alarm = any(SHARED_CELLS.get(cause, lambda _: True)(problem) for cause in causes & FALSE_ALARMS)
            assert (problem.origin == "pytorch") == (problem.status in FAILING and not is_false_alarm), cell.id
    assert sum(cell.status in FAILING for cell in matrix.cells) == 210
    assert labels(matrix) == KNOWN_ISSUES.keys()


@pytest.mark.parametrize(
    ("changes", "unlabelled"),
    [
        ({"backend": "rocm", "torch": "2.11.0+rocm7.1"}, {"eig-overwrites-input"}),
        ({"torch": "2.14.0a0+git1"}, {"avg-pool-channels-last-padding", "attention-mask-only-gradient"}),
        ({"backend": "directml"}, KNOWN_ISSUES.keys()),
        ({"torch": "3.0"}, KNOWN_ISSUES.keys()),
        ({"torch": "unknown"}, KNOWN_ISSUES.keys()),
        ({"witnessed": True}, KNOWN_ISSUES.keys()),
    ],
)
def test_a_saved_matrix_is_labelled_only_where_the_fault_is_to_be_expected(h200, changes, unlabelled):
    assert KNOWN_ISSUES.keys() - labels(h200(**changes)) == unlabelled


def test_merging_keeps_both_inferred_and_witnessed_origins(h200, tmp_path):
    old, new = h200(), h200(witnessed=True)
    parts = [("a", replace(old, cells=old.cells[:40])), ("b", replace(new, cells=new.cells[40:]))]
    (tmp_path / "whole.json").write_bytes(encode(merge(parts, allow_incomplete=True)))
    assert read_saved(tmp_path / "whole.json").cells == old.cells[:40] + new.cells[40:]


def test_summaries_keep_pytorchs_faults_apart(h200):
    matrix = h200()
    report = GateReport(Gate(), matrix.cells, {}, [], [], "", False)
    for text in ("\n".join(terminal.summary(matrix, None)), github.job_summary(matrix, report, [])):
        own, known = text.split(finding_text.OF_PYTORCH)
        assert "failed only by PyTorch's own known issues" in text
        assert "channels-last" not in own
        assert "wrong gradients for channels-last input" in known


KEY = CellKey("ops", "aminmax", "float32", "forward")
KNOWN = Outcome(status="mismatch", origin="pytorch", known_fault="aminmax-keepdim", family="arguments", detail="known")
OWN = Outcome(status="mismatch", family="layout", detail="own", size=99)
OWN_ERROR = Outcome(status="error", family="layout", detail="own")


def test_the_devices_fault_is_the_one_shown():
    assert to_cell(KEY, [KNOWN, OWN]).detail.startswith("own")


@pytest.mark.parametrize(
    ("entry", "outcomes", "strict", "regresses"),
    [
        (None, [KNOWN], False, False),
        (None, [KNOWN], True, True),
        (None, [KNOWN, OWN_ERROR], False, True),
        (Entry("pass"), [KNOWN], False, True),
        (Entry("mismatch"), [KNOWN, OWN], True, False),
        ("recorded", [KNOWN], True, False),
        ("recorded", [KNOWN, OWN], False, True),
        ("recorded", [OWN_ERROR], False, True),
    ],
)
def test_the_gate(entry, outcomes, strict, regresses, tmp_path):
    entries = {KEY.id: entry} if entry else {}
    if entry == "recorded":
        write_baseline(updated(Baseline(), Origin(), [to_cell(KEY, [KNOWN])]), tmp_path / "base.json")
        entries = read_baseline(tmp_path / "base.json").cells
    assert bool(Gate("base.json", entries, strict=strict).regression(to_cell(KEY, outcomes))) == regresses


def test_a_diff_sees_the_device_fail_behind_pytorchs_fault():
    assert compare([to_cell(KEY, [KNOWN])], [to_cell(KEY, [KNOWN, OWN])]).regressions


@pytest.fixture
def run_faulty(run_pytest, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "rigs/faulty_pytorch"), prepend=os.pathsep)
    return lambda *args, backend="faulty_pytorch", **options: run_pytest(
        f"--amd-backend={backend}:sim", *args, **options
    )


def origins(cell):
    return {problem["origin"] for problem in cell["problems"]}


def test_each_fault_is_labelled_and_none_fails_the_run(run_faulty, read_matrix):
    ops = ",".join({fault.ops[0] for fault in KNOWN_ISSUES.values()})
    narrow = ("grid_sampler_2d/float16/backward", "masked.mean/float16/forward", "hardsigmoid/float64/forward")
    cells = f"(float32 and not grid_sampler and not masked.mean) or {' or '.join(narrow)}"
    families = "--amd-cases=layout,forms,values,shapes,arguments,gradients"
    result = run_faulty("--amd-suite=ops", f"--amd-ops={ops}", families, "-k", cells, "-rx")
    assert result.ret == 0
    problems = [problem for cell in read_matrix()["cells"] for problem in cell["problems"]]
    assert {problem["known_fault"] for problem in problems} == KNOWN_ISSUES.keys()
    result.stdout.fnmatch_lines(["XFAIL*avg_pool2d*A known issue of PyTorch itself*issues/188344"])


def test_strict_fails_them_also_under_xdist(run_faulty, pytester):
    pytest.importorskip("xdist")
    pytester.makeini("[pytest]\namd_strict = true")
    result = run_faulty("--amd-suite=ops", "--amd-ops=aminmax", "--amd-dtypes=int64", "--amd-cases=arguments", "-n1")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["A known issue of PyTorch itself*aminmax over all dimensions*"])


def test_any_other_fault_in_the_same_cell_still_fails(run_faulty, read_matrix, pytester):
    pytester.makepyfile(
        fragile="""
        import os
        import faulty_pytorch
        from pytest_amdgpu.backends.sim import kernels

        def hook(op, args, kwargs, run):
            if op._opname == "aminmax" and args[0].tolist() == [[1, 0, 2], [4, 3, 5]]:
                os.abort()  # in the probe
            result = run(args, kwargs)
            if op._opname == "hardsigmoid" and args[0].storage_offset():
                result += 1e-6  # where no probe looks
            return result

        kernels.hooks.insert(0, hook)
        """
    )
    faults = (
        "spoil@avg_pool2d_backward if channels_last; scale=1.01@hardswish; raise@channel_shuffle if transposed; "
        "raise@_linalg_eigvals if stepped"
    )
    ops = "aminmax,nn.functional.avg_pool2d,nn.functional.hards[iw]*,nn.functional.channel_shuffle,linalg.eigvals"
    chosen = "(backward and avg_pool) or (forward and not avg_pool)"
    options = f"--amd-ops={ops}", "--amd-dtypes=float64", "--amd-cases=layout,arguments", "-k", chosen
    result = run_faulty("--amd-suite=ops", *options, faults=faults, backend="fragile")
    result.assert_outcomes(failed=6)
    cells = {cell["name"].rpartition(".")[2]: cell for cell in read_matrix()["cells"]}
    assert all("device" in origins(cell) for cell in cells.values())
    assert origins(cells["hardswish"]) == origins(cells["avg_pool2d"]) == origins(cells["aminmax"]) == {"device"}
    assert origins(cells["hardsigmoid"]) == {"device", "pytorch"}
    assert cells["aminmax"]["status"] == "mismatch"
    assert origins(cells["eigvals"]) == {"device", "pytorch"}
    result.stdout.fnmatch_lines(
        ["The device's own faults: error in layout: stepped*", "Also, in other cases: A known*"]
    )


def test_a_users_test_still_fails_and_is_told_why(run_faulty, read_matrix, pytester):
    pytester.makepyfile(
        test_own="""
        import torch

        def test_shuffle(amd_device):
            torch.nn.ChannelShuffle(2)(torch.ones(1, 4, 2, 3, device=amd_device).mT)

        def test_view(amd_device):
            torch.ones(2, 3, device=amd_device).T.view(-1)
        """
    )
    result = run_faulty()
    result.assert_outcomes(failed=2)
    assert [origins(cell) for cell in read_matrix()["cells"]] == [{"pytorch"}, {"device"}]
    result.stdout.fnmatch_lines(["*- amdgpu -*", "A known issue of PyTorch itself*channel-shuffle-view*"])
