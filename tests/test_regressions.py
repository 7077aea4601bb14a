"""The gate and `diff` give one answer to "did it get worse?"."""

import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_amdgpu.cli import main
from pytest_amdgpu.results.baseline import Baseline, Entry, Origin, encode, read_baseline, updated, write_baseline
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.diff import Runs, compare
from pytest_amdgpu.results.document import CellKey, RunInfo
from pytest_amdgpu.results.gate import Gate
from pytest_amdgpu.results.outcomes import Outcome, failure, to_cell
from pytest_amdgpu.results.storage import read_matrix

SAMPLES = Path(__file__).parent / "samples"
PROGRAM, OP = CellKey("models", "train.py", "any", "test"), CellKey("ops", "erf", "float32", "forward")
WORKLOAD = CellKey("fp16", "gpt", "float16", "training")
NAN = 1e300


def died(op="aten::erf", statement="torch.erf(x)", signal="SIGABRT"):
    death = failure(Cause.PROCESS_DIED, "", "crash", f"The process died with {signal}")
    return replace(death, family="ending", kind=op, statement=statement)


def wrong(error, kind="aten::erf (forward)", family="wrong ops", **fields):
    metrics = {"max_rel_error": error} if error else {}
    return replace(failure(Cause.WRONG_OP, ""), family=family, kind=kind, metrics=metrics, **fields)


def refused(words, kind="out="):
    return replace(failure(Cause.UNSUPPORTED, "", "unsupported", words), family="forms", kind=kind)


def got_worse(then, now, key=PROGRAM):
    old, new = to_cell(key, then), to_cell(key, now)
    by_gate = Gate("base.json", updated(Baseline(), Origin(), [old]).cells).regression(new)
    assert bool(compare([old], [new]).regressions) == bool(by_gate)
    return bool(by_gate)


@pytest.mark.parametrize(
    ("then", "now", "is_worse"),
    [
        ([died()], [died()], False),
        ([died()], [died(op="aten::sin")], True),
        ([died()], [died(statement="y.erf()")], True),
        ([died()], [died(signal="SIGSEGV")], True),
        ([died(signal="0xC0000409 (abort)")], [died(signal="0xC0000005 (access violation)")], True),
        ([died(op="", statement="")], [died()], False),  # as 0.2.0 saved it
        ([died(op="", statement="")], [died(signal="SIGSEGV")], True),
        ([wrong(2e-4)], [wrong(5e-4)], False),
        ([wrong(2e-4)], [wrong(2e-2)], True),
        ([wrong(2e-4)], [wrong(NAN)], True),
        ([wrong(2e-4)], [wrong(float("nan"))], True),
        ([wrong(0.5)], [wrong(NAN)], True),
        ([wrong(0.9)], [wrong(40.0)], False),
        ([wrong(1e30)], [wrong(NAN)], False),
        ([wrong(NAN)], [wrong(NAN)], False),
        ([wrong(None)], [wrong(NAN)], False),  # as 0.2.0 saved it
        ([wrong(NAN, "aten::sin"), wrong(2e-4)], [wrong(NAN, "aten::sin"), wrong(0.1)], True),
        ([wrong(0.1)], [wrong(0.1, origin="pytorch", known_fault="erf")], False),
        ([wrong(0.1, origin="pytorch", known_fault="erf")], [wrong(0.1)], True),
    ],
)
def test_a_listed_failure_tolerates_only_itself(then, now, is_worse):
    assert got_worse(then, now) == is_worse


def test_an_op_that_is_refused_in_other_words_or_in_place_of_a_failure_is_no_worse():
    assert not got_worse([refused("No.")], [refused("Not supported.")], OP)
    assert not got_worse([wrong(0.1, "out=", "forms")], [refused("No.")], OP)
    assert got_worse([refused("No.")], [refused("No."), refused("Nor this.")], OP)
    assert got_worse([refused("No.")], [refused("No.", "in-place")], OP)


def random_outcome(rng):
    family, kind = rng.choice(["opinfo", "layout"]), rng.choice(["", "transposed"])
    outcome = rng.choice(
        [
            *[Outcome(status="pass")] * 5,
            Outcome(status="not_applicable"),
            died(statement=rng.choice(["", "f(x)"]), signal=rng.choice(["SIGABRT", "SIGSEGV"])),
            wrong(rng.choice([None, 1e-4, 3e-4, 0.01, 2.0, NAN])),
            wrong(0.01, origin="pytorch", known_fault="known"),
            refused(rng.choice(["No.", "Never."])),
            failure(Cause.RAISED, "", "error", rng.choice(["Bad.", "Worse."])),
            failure(Cause.HUNG, "", "timeout"),
        ]
    )
    ops = rng.choice([[], [], [], ["aten::a"], ["aten::b"]])
    placement = "fallback" if ops else rng.choice(["device", "unknown"])
    return replace(outcome, family=family, kind=kind, placement=placement, fallback_ops=ops)


@pytest.mark.parametrize("seed", range(5))
def test_the_gate_and_diff_agree_on_random_matrices(seed, tmp_path):
    rng, old, new = random.Random(seed), [], []
    for number in range(300):
        key = replace(rng.choice([PROGRAM, OP, WORKLOAD]), name=f"cell{number}")
        then = [random_outcome(rng) for _ in range(rng.randint(1, 4))]
        old.append(to_cell(key, then))
        new.append(to_cell(key, [random_outcome(rng) if rng.random() < 0.4 else case for case in then]))
    write_baseline(updated(Baseline(), Origin(), old), tmp_path / "base.json")
    gate = Gate("base.json", read_baseline(tmp_path / "base.json").cells)

    regressed = {cell.id for cell in new if gate.regression(cell)}
    assert regressed == {change.new.id for change in compare(old, new).regressions}
    assert 30 < len(regressed) < 270
    assert not any(map(gate.regression, old))
    assert compare(old, old).unchanged == len(old)


@pytest.mark.parametrize("order", [1, -1])
def test_the_same_bugs_under_two_releases_are_no_change(order, capsys):
    paths = [str(SAMPLES / release / "own-tests-matrix.json") for release in ("ac363af", "0.2.0")]
    assert main(["diff", *paths[::order]]) == 0
    assert "0 regressions and 0 fixes in 5 cells" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "kind", "is_worse"),
    [("grids", "", False), ("layout", "heads swapped", False), ("layout", "offset", True)],
)
def test_what_only_the_later_release_tries_is_no_regression(family, kind, is_worse):
    runs = (
        RunInfo(tool_version="0.1.0", families=["layout"]),
        RunInfo(tool_version="0.2.0", families=["layout", "grids"]),
    )
    passing = Outcome(status="pass", family="layout")
    old, new = to_cell(OP, [passing]), to_cell(OP, [passing, wrong(0.1, kind, family)])
    assert bool(compare([old], [new], Runs.of(*runs)).regressions) == is_worse


def test_a_baseline_of_0_2_0_tolerates_what_it_did():
    gate = Gate("base.json", read_baseline(SAMPLES / "0.2.0/own-tests-baseline.json").cells)
    assert all(map(gate.tolerates, read_matrix(SAMPLES / "0.2.0/own-tests-matrix.json").cells))
    any_death = Entry("crash", problems={"crash": {"ending: process_died": "1"}})
    assert Gate("base.json", {PROGRAM.id: any_death}).tolerates(to_cell(PROGRAM, [died(signal="SIGSEGV")]))


def test_the_sample_of_version_3_gates_and_is_written_back_unchanged():
    baseline = read_baseline(SAMPLES / "baseline-v3.json")
    assert encode(baseline) == (SAMPLES / "baseline-v3.json").read_bytes()
    gate = Gate("base.json", baseline.cells)
    assert gate.tolerates(to_cell(PROGRAM, [wrong(2e-4), died()]))
    assert "NaN or infinity, was 0.0002" in gate.regression(to_cell(PROGRAM, [wrong(NAN), died()]))


def test_an_old_matrix_of_the_null_adapter_is_known_to_compute_nothing(tmp_path):
    text = (SAMPLES / "ac363af/sim-matrix.json").read_text(encoding="utf-8")
    before = read_matrix(SAMPLES / "ac363af/sim-matrix.json").environment
    text = text.replace('"backend":"sim"', '"backend":"directml"').replace(before.device_name, "Null AMD Radeon")
    (tmp_path / "matrix.json").write_text(text, encoding="utf-8")
    assert (before.computes_nothing, read_matrix(tmp_path).environment.computes_nothing) == (False, True)
