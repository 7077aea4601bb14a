"""Causes have stable codes, old matrices get them when read, and no decision rests on a cause's words."""

import gzip
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_amdgpu.report.site.gaps import gaps_of
from pytest_amdgpu.results.causes import BY_CODE, OPEN_ENDED
from pytest_amdgpu.results.diff import compare
from pytest_amdgpu.results.document import Problem
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.migration import migrated
from pytest_amdgpu.results.storage import encode, read_matrix
from tests.browser.pages import cell, matrix_of

ADD = "ops/add/float32/forward"
CODES = """
    wrong_values wrong_non_finite wrong_shape wrong_dtype wrong_result_count wrong_device wrong_seeding
    wrong_distribution changes_input writes_outside_view no_gradient half_accumulator intermediate_overflow
    overflow_stays_finite wrong_with_mask wrong_image wrong_in_float32_too wrong_autocast wrong_grad_scaler overflow
    wrong_op wrong_output wrong_eval_output wrong_loss wrong_gradient dropped_gradient non_finite_gradients
    wrong_optimizer_step wrong_buffer does_not_learn memory_grows cpu_fallback synchronize_returns_early unsupported
    raised assertion_failed out_of_memory device_lost process_died hung fatal_dtype machine_down cut_off_twice
    predicted not_measured other
"""


def test_no_code_is_renamed_or_dropped():
    assert set(CODES.split()) <= BY_CODE.keys()


@pytest.mark.parametrize(
    ("family", "status", "words", "code"),
    [
        ("opinfo", "mismatch", "Wrong NaN or infinity", "wrong_non_finite"),
        ("opinfo", "mismatch", "The device was lost", "device_lost"),
        ("opinfo", "error", "Out of memory", "out_of_memory"),
        ("opinfo", "error", "RuntimeError: Wrong values", "raised"),
        ("opinfo", "unsupported", "NotImplementedError: no", "unsupported"),
        ("opinfo", "crash", "The process died with SIGSEGV", "process_died"),
        ("opinfo", "crash", "Predicted: Check failed", "predicted"),
        ("prediction", "error", "aten::add would raise RuntimeError: no", "predicted"),
        ("", "crash", "The machine froze or went down", "machine_down"),
        ("", "timeout", "The run was killed, over 60 s after its last progress,", "hung"),
        ("", "leak", "Memory grows: allocated", "memory_grows"),
        ("", "mismatch", "AssertionError: assert N == N", "assertion_failed"),
        ("", "not_run", "The worker did not start.", "not_measured"),
        ("", "mismatch", "Words that no release wrote", "other"),
    ],
)
def test_old_words_map_to_a_code_and_are_kept(family, status, words, code):
    old, new = Problem(family, "", status, words, 1), Problem(family, "", status, words, 1, code="from_a_later_release")
    [read] = migrated(matrix_of(cell(ADD, status, problems=[old, new]))).cells
    assert read.problems == [replace(old, code=code, decides=True), new]


def reworded(matrix):
    """As a release with other wordings would have saved it, before any origin was inferred."""

    def reword(problem):
        words = problem.cause if BY_CODE[problem.code] in OPEN_ENDED else "Quite other words"
        return replace(problem, cause=words, origin="device", known_fault="")

    return replace(matrix, cells=[replace(one, problems=list(map(reword, one.problems))) for one in matrix.cells])


def decisions(matrix):
    return (
        [(problem.origin, problem.known_fault) for one in matrix.cells for problem in one.problems],
        [(finding.id, finding.cells) for finding in findings(matrix)],
        [gaps_of(one, matrix.evidence) for one in matrix.cells],
    )


def test_rewording_a_cause_changes_no_decision(tmp_path):
    saved = tmp_path / "matrix.json"
    saved.write_bytes(gzip.decompress((Path(__file__).parent / "samples/h200-ops.json.gz").read_bytes()))
    before = read_matrix(saved)
    saved.write_bytes(encode(reworded(before)))
    after = read_matrix(saved)
    assert after != before
    assert decisions(after) == decisions(before)
    assert compare(before.cells, after.cells).unchanged == len(before.cells)
    half_and_half = replace(before, cells=before.cells[:100] + after.cells[100:])
    assert decisions(half_and_half) == decisions(before)
