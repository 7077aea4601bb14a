"""The project's own site shows only what each rig can show."""

import runpy
from pathlib import Path

import pytest

from pytest_amdgpu.report.html import render
from pytest_amdgpu.report.site.gaps import workload_of
from pytest_amdgpu.report.wording import ROUTING_CAVEAT, evidence_label
from pytest_amdgpu.results.document import Problem
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.support import verdict
from tests.browser.pages import cell, matrix_of, saved

SITE = Path(__file__).parents[1] / "site"
contributed_matrices = runpy.run_path(str(SITE / "build.py"))["contributed_matrices"]

ADD = "ops/add/float32/forward"
WRONG = Problem("opinfo", "", "mismatch", "Wrong values", 1)
MISSING = Problem("opinfo", "", "unsupported", "Could not run …", 1)
ABORT = Problem("opinfo", "", "crash", "SIGABRT: Invalid or unsupported data type BFloat16", 1)
SEGFAULT = Problem("opinfo", "", "crash", "The process died with SIGSEGV", 1)


@pytest.mark.parametrize(
    ("status", "problems", "expected"),
    [
        ("pass", [], "unchecked"),
        ("mismatch", [WRONG], "unchecked"),
        ("mismatch", [WRONG, MISSING], "unsupported"),
        ("mismatch", [WRONG, Problem("opinfo", "", "error", "The matrix is singular", 1)], "unknown"),
        ("crash", [SEGFAULT], "unknown"),
        ("crash", [SEGFAULT, ABORT], "crash"),
    ],
)
def test_the_null_adapter_shows_routing_and_no_values(status, problems, expected):
    values = {"detail": "got 12345", "script": "12345", "metrics": {"max_abs_error": 12345}, "cases": {"pass": 12345}}
    measured = cell(ADD, status, problems=problems, placement="fallback", fallback_ops=["aten::add"], **values)
    matrix = as_far_as_shown(
        matrix_of(measured, backend="directml", device_name="Null AMD Radeon", computes_nothing=True)
    )
    [reduced] = matrix.cells
    assert (verdict(reduced, matrix.evidence), reduced.fallback_ops) == (expected, ["aten::add"])
    assert reduced.status not in ("pass", "mismatch")
    assert "12345" not in repr(reduced)
    assert "Radeon" not in repr(matrix)
    assert evidence_label(matrix) == "software, not AMD hardware; routing only"
    assert ROUTING_CAVEAT in render(matrix)


@pytest.mark.parametrize(
    "problem", [ABORT, Problem("", "", "error", "Cannot set version_counter for inference tensor", 1)]
)
def test_the_plugins_own_refusal_keeps_its_status_and_script(problem):
    [reduced] = as_far_as_shown(
        matrix_of(
            cell(ADD, problem.status, problems=[problem], script="import torch"),
            backend="directml",
            device_name="Null AMD",
            computes_nothing=True,
        )
    ).cells
    assert (reduced.status, reduced.script) == (problem.status, "import torch")


def test_only_runs_on_a_gpu_can_be_contributed(tmp_path):
    paths = saved(tmp_path, matrix_of(evidence="amd-hardware"))
    assert contributed_matrices(tmp_path) == list(map(Path, paths))
    saved(tmp_path, matrix_of(evidence="software"))
    with pytest.raises(SystemExit, match="Only runs on a GPU"):
        contributed_matrices(tmp_path)


def test_a_model_is_known_by_its_cells_fields_even_in_a_new_suite():
    models = [
        "newsuite/newnet/float32/training",
        "fallback/newnet/float32/backward",
        "fp16/newnet.autocast/float16/inference",
    ]
    others = [
        *("ops/matmul/float32/forward", "fp16/denormals/float16/forward", "fallback/optim.Adam/float32/optimizer"),
        *("export/vit.onnx/float32/inference", "memory/vit.max_batch/float32/training"),
        *("throughput/dataloader/float32/training", "export/checkpoint/float32/forward"),
    ]
    assert {workload_of(cell(cell_id)) for cell_id in models} == {"newnet"}
    assert {workload_of(cell(cell_id)) for cell_id in others} == {""}
