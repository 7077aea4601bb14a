"""`pytest-amdgpu diff`."""

import json
import random
import re

import pytest

from pytest_amdgpu.cli import main
from pytest_amdgpu.results.diff import compare
from pytest_amdgpu.results.document import FAILING, WORST_FIRST, Problem
from tests.browser.pages import cell, matrix_of, saved

ADD, MUL, LERP, SIN = (f"ops/{name}/float32/forward" for name in ("add", "mul", "lerp", "sin"))
SEEDS = range(200)


@pytest.fixture
def diff(tmp_path, capsys):
    def run(old, new, *options):
        status = main(["diff", *saved(tmp_path, old, new), *options])
        return status, "".join(capsys.readouterr())

    return run


def random_cells(chance, statuses=WORST_FIRST):
    cells = []
    for number in chance.sample(range(30), 20):
        placement = chance.choice(["device", "fallback", "unknown"])
        ops = chance.sample(["aten::a", "aten::b"], chance.randrange(3)) if placement == "fallback" else []
        status = chance.choice(statuses)
        cells.append(cell(f"ops/op{number}/float32/forward", status, placement=placement, fallback_ops=ops))
    return cells


def ids(changes):
    return [change.new.id for change in changes]


def test_a_matrix_never_differs_from_itself_in_any_order():
    for seed in SEEDS:
        cells = random_cells(random.Random(seed))
        found = compare(cells, reversed(cells))
        assert (found.unchanged, found.compared, found.added, found.removed) == (20, 20, [], [])


def test_every_cell_is_counted_once_and_swapping_swaps_new_and_removed():
    for seed in SEEDS:
        chance = random.Random(seed)
        old, new = random_cells(chance), random_cells(chance)
        found = compare(old, new)
        listed = ids(found.regressions + found.fixes + found.other_changes) + [
            c.id for c in found.added + found.removed
        ]
        assert len(listed) == len(set(listed)) == len({c.id for c in old + new}) - found.unchanged
        assert compare(new, old).added == found.removed


def test_a_lost_pass_is_always_a_regression_and_undoing_a_fix_is_one():
    measured = [status for status in WORST_FIRST if status not in ("not_run", "not_applicable")]
    for seed in SEEDS:
        chance = random.Random(seed)
        old, new = random_cells(chance), random_cells(chance)
        passed = {c.id for c in old if c.status == "pass"}
        assert {c.id for c in new if c.id in passed and c.status != "pass"} <= set(ids(compare(old, new).regressions))
        old, new = random_cells(chance, measured), random_cells(chance, measured)
        assert set(ids(compare(old, new).fixes)) <= set(ids(compare(new, old).regressions))


def test_it_lists_each_kind_of_change_and_exits_1(diff):
    old = matrix_of(cell(ADD), cell(MUL, "crash"), cell(LERP, placement="device"), cell("ops/cos/float32/forward"))
    falling_back = cell(LERP, placement="fallback", fallback_ops=["aten::lerp.Scalar_out"])
    new = matrix_of(cell(ADD, "mismatch", detail="2 of 4 wrong\nmore"), cell(MUL), falling_back, cell(SIN, "error"))
    status, output = diff(old, new)
    assert status == 1
    assert output.count("simulated, not AMD hardware") == 2
    assert output.endswith(f"""
Regressions (2):
  - {ADD}: pass -> mismatch (2 of 4 wrong)
  - {LERP}: pass -> pass with CPU fallback (now on the CPU: aten::lerp.Scalar_out)

Fixes (1):
  - {MUL}: crash -> pass

New cells (1):
  - {SIN}: error

Removed cells (1):
  - ops/cos/float32/forward: pass

2 regressions and 1 fix in 3 cells compared; 1 new (1 failing), 1 removed.
""")
    assert [entry["id"] for entry in json.loads(diff(old, new, "--json")[1])["regressions"]] == [ADD, LERP]
    assert f"| {MUL} | crash | pass |" in diff(old, new, "--markdown")[1]


def test_fixes_and_new_and_removed_cells_exit_0(diff):
    assert diff(matrix_of(cell(ADD, "crash"), cell(MUL)), matrix_of(cell(ADD), cell(SIN, "crash")))[0] == 0


@pytest.mark.parametrize("status", sorted(FAILING - {"not_run"}))
def test_a_fallback_that_a_failure_no_longer_reaches_is_no_fix(status):
    old = cell(LERP, status, placement="fallback", fallback_ops=["aten::lerp"])
    assert compare([old], [cell(LERP, status, placement="device")]).fixes == []


def test_hiding_a_name_does_not_hide_a_regression(diff):
    test = "models/test_zelda.py::test_a/float32/forward"
    status, output = diff(matrix_of(cell(test)), matrix_of(cell(test, "error", detail="no /home/zelda/weights")))
    assert status == 1
    assert "zelda" not in output


def test_comparing_nothing_is_not_green(diff):
    status, output = diff(matrix_of(cell(ADD)), matrix_of(cell(MUL)))
    assert status == 4
    assert "no cell in common" in output


def test_an_incomplete_run_is_refused_unless_asked_for(diff):
    whole, cut = matrix_of(cell(ADD)), matrix_of(cell(ADD, "not_run"))
    assert diff(whole, cut)[0] == 4
    status, output = diff(whole, cut, "--allow-incomplete")
    assert status == 1
    assert "; incomplete]" in output


@pytest.mark.parametrize("options", [(), ("--markdown",), ("--json",)])
def test_driver_text_gives_no_command_to_a_terminal_or_a_ci_runner(diff, options):
    hostile = "\x1b[2J\r::error::x ##[error]y ##vso[task.complete]"
    cell_id = f"::error::/{hostile}\n::warning::/float32/forward"
    new = matrix_of(cell(cell_id, "error", detail=hostile), device_name=f"\n{hostile}")
    status, output = diff(matrix_of(cell(cell_id)), new, *options)
    assert status == 1
    assert not re.search(r"(?m)^\s*::|##\w*\[|[\x1b\r]", output)


def wrong(*kinds, error=0.01, count=1):
    problems = [Problem("layout", kind, "mismatch", "Wrong values", count, code="wrong_values") for kind in kinds]
    cases = {"mismatch": count * len(kinds), "pass": 20 - count * len(kinds)}
    fields = {"cases": cases, "families": {"layout": cases}, "metrics": {"max_rel_error": error}}
    return cell(ADD, "mismatch", problems=problems, aten_ops=["aten::add"], **fields)


def timed(*rounds, **metrics):
    return cell("throughput/gpt/float32/training", metrics={"round_seconds": list(rounds), **metrics})


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (wrong("stepped"), wrong("stepped", "offset"), "new mismatch (layout: offset: wrong_values)"),
        (wrong("stepped"), wrong("stepped", count=5), "wrong_values: 5 of 20, was 1 of 20"),
        (wrong("stepped"), wrong("stepped", error=0.5), "wrong_values: 0.5, was 0.01"),
        (timed(1.0, 1.1, 1.2), timed(2.0, 2.2, 2.4), "2.00 times as slow"),
        (timed(peak_bytes=2**25), timed(peak_bytes=2**26), "peak memory went from 32.0 to 64.0 MiB"),
        (timed(largest_batch=64), timed(largest_batch=32), "the largest batch went from 64 to 32"),
    ],
)
def test_a_cell_can_get_worse_with_the_same_status(diff, old, new, reason):
    status, text = diff(matrix_of(old), matrix_of(new))
    assert (status, reason in text) == (1, True)
    status, text = diff(matrix_of(new), matrix_of(old))
    assert (status, "0 regressions and 1 fix" in text) == (0, True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (wrong("stepped"), wrong("stepped", error=0.02)),
        (timed(1.0, 1.1, 2.1), timed(2.0, 2.2, 2.4)),
        (timed(peak_bytes=2**25), timed(peak_bytes=2**25 + 2**20)),
    ],
)
def test_noise_is_no_change(old, new):
    assert compare([old], [new]).unchanged == 1


def test_new_and_fixed_findings_and_changed_versions_are_named(diff):
    old = matrix_of(wrong("stepped"), cell(SIN), cell(MUL, "error"), driver="1.0")
    new = matrix_of(
        cell(ADD), cell(SIN, "crash", aten_ops=["aten::sin"]), cell(LERP, "error"), torch="2.11.0", driver="2.0"
    )
    data = json.loads(diff(old, new, "--json")[1])
    assert [[f["id"] for f in data[key]] for key in ("new_findings", "fixed_findings")] == [
        ["sin-crash"],
        ["add-wrong-layout"],
    ]
    assert "Changed: torch 2.10.0 -> 2.11.0; driver 1.0 -> 2.0" in diff(old, new)[1]
    assert "1 new finding and 1 fixed" in diff(old, new, "--markdown")[1]
