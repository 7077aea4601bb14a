"""The order of cells, --amd-budget, progress, and how xdist's workers are dealt cells."""

import random

import pytest

from benchmarks.dealing import play
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.results.usefulness import rank
from pytest_amdgpu.session.progress import TimeEstimate
from pytest_amdgpu.session.settings import _duration

OPS = ("--amd-backend=sim", "--amd-suite=ops", "--amd-depth=quick", "--amd-ops=acos,mul", "--amd-dtypes=fp32,fp64")


def node_id(cell_id):
    suite = cell_id.partition("/")[0]
    return f"suites/test_{suite}.py::test_it[{cell_id}]"


def measured(matrix):
    return [cell["id"] for cell in matrix["cells"] if cell["status"] != "not_run"]


def test_what_models_use_comes_first():
    in_order = [
        *("ops/mul/float32/backward", "ops/nn.functional.conv2d/float32/forward", "ops/softmax/bfloat16/forward"),
        *("ops/mul/int64/forward", "fp16/gpt/float16/forward", "ops/nn.functional.mish/float32/forward"),
        *("ops/acos/float32/forward", "ops/acos/bool/forward", "export/gpt/float32/forward"),
    ]
    assert sorted(set(in_order), key=lambda cell_id: rank(CellKey.parse(cell_id))) == in_order


@pytest.mark.parametrize(
    ("text", "seconds"), [("5m", 300), ("90", 90), ("1h30m", 5400), ("2 Minutes", 120), ("1.5 min", 90), ("20s", 20)]
)
def test_a_budget_is_read_as_people_write_it(text, seconds):
    assert _duration(text) == seconds


@pytest.mark.parametrize("text", ["0", "-5m", "5ms", "1h30", "1,5m", "soon", "1.2.3", "inf"])
def test_any_other_budget_is_refused(text):
    with pytest.raises(SetupError, match="such as 90s"):
        _duration(text)


@pytest.mark.end_to_end
def test_a_budget_ends_with_a_matrix_that_resuming_finishes_and_no_gate_passes(pytester, run_pytest, read_matrix):
    result = run_pytest(*OPS, "--amd-budget=0.01s")
    matrix = read_matrix()
    assert (result.ret, matrix["complete"], measured(matrix)) == (0, False, ["ops/mul/float32/forward"])
    assert "--amd-budget ran out" in matrix["by_id"]["ops/acos/float32/forward"]["detail"]
    result.stdout.fnmatch_lines(["INCOMPLETE*", "* No bug was found in it.", "*left out 7 tests.*--amd-resume*"])
    assert "Findings:" not in result.stdout.str()

    pytester.makepyfile(test_own="def test_own(amd_device): pass")
    gated = run_pytest(*OPS, "test_own.py", "--amd-budget=0.01s", "--amd-resume", "--amd-update-baseline", "-n2")
    assert gated.ret == 1
    assert {"ops/mul/float32/forward", "models/test_own.py::test_own/any/test"} < set(measured(read_matrix()))
    assert len(measured(read_matrix())) <= 4

    finished = run_pytest(*OPS, "--amd-budget=1h", "--amd-resume")
    assert (finished.ret, read_matrix()["complete"], "left out" in finished.stdout.str()) == (0, True, False)


def test_a_budget_needs_suites(run_pytest):
    result = run_pytest("--amd-backend=sim", "--amd-budget=5m")
    assert (result.ret, "Add --amd-suite=all" in result.stderr.str()) == (4, True)


def test_progress_gives_the_time_left_and_the_worst_finding(pytester, run_pytest):
    pytester.makeconftest(
        "import pytest_amdgpu.session.progress as p; p.SECONDS_IN_A_LOG = p.SECONDS_ON_A_TERMINAL = 0"
    )
    run_pytest(*OPS, faults="scale=2@mul").stdout.fnmatch_lines(
        [
            "amdgpu: 7 tests left, and about * s. The device passes 0 of 8 tests so far*",
            "amdgpu: The worst so far: *mul*",
        ]
    )


def test_the_time_left_follows_the_kind_of_cell_and_the_number_of_workers():
    estimate, quick, slow = (
        TimeEstimate(),
        node_id("ops/mul/float32/forward"),
        node_id("ops/nn.functional.conv2d/float32/forward"),
    )
    assert estimate.seconds_for([quick], 0) is None
    estimate.add(quick, 1)
    estimate.add(slow, 9)
    assert (estimate.seconds_for([quick] * 4, elapsed=10), estimate.seconds_for([slow] * 4, elapsed=5)) == (4, 18)


@pytest.mark.parametrize("seed", range(60))
def test_every_cell_runs_once_and_timed_ones_alone_whatever_workers_die(seed):
    rng = random.Random(seed)
    untimed, timed = rng.choice([0, 1, 3, 40]), rng.choice([0, 1, 2, 6])
    suites = ["ops"] * untimed + ["throughput"] * timed or ["ops"]
    ids = [node_id(f"{suite}/cell{index}/float32/forward") for index, suite in enumerate(suites)]
    dies_in = {index for index in range(len(ids)) if rng.random() < 0.15}
    spans = play(ids, [rng.expovariate(1) for _ in ids], rng.choice([1, 2, 5]), dies_in)
    assert [alive for (_, _, alive), suite in zip(spans, suites, strict=True) if suite == "throughput"] == [1] * timed


def test_sixteen_workers_take_the_first_cells_first_and_end_together():
    rng = random.Random(0)
    seconds = [rng.expovariate(1 if index < 500 else 10) for index in range(5000)]
    spans = play([node_id(f"ops/cell{index}/float32/forward") for index in range(5000)], seconds, 16)
    assert [start for start, _, _ in spans[:16]] == [0] * 16
    assert max(end for _, end, _ in spans) < 1.05 * sum(seconds) / 16
