"""The baseline and merge, as pure functions."""

import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.results import storage
from pytest_amdgpu.results.baseline import Baseline, Entry, Origin, encode, read_baseline, updated, write_baseline
from pytest_amdgpu.results.document import WORST_FIRST, CellKey, Environment, Matrix, RunInfo
from pytest_amdgpu.results.gate import Gate
from pytest_amdgpu.results.merge import merge

seeded = settings(derandomize=True, database=None, max_examples=60, deadline=None)
ENVIRONMENT = Environment(backend="rocm", device_name="卡", torch="2.9.0")
MEASURED = [status for status in WORST_FIRST if status != "not_run"]


def cell(name="add", status="pass", fallback_ops=(), **fields):
    fields.setdefault("placement", "fallback" if fallback_ops else "device")
    return CellKey("ops", name, "float32", "forward").cell(status, fallback_ops=sorted(fallback_ops), **fields)


def matrix(cells, shard="", **changes):
    fields = {"complete": True, "evidence": "amd-hardware", "environment": ENVIRONMENT, **changes}
    return Matrix(**fields, run=RunInfo(shard=shard, plan="p"), cells=sorted(cells, key=lambda cell: cell.id))


cell_lists = st.lists(
    st.builds(cell, st.text(), st.sampled_from(MEASURED), st.sets(st.sampled_from("abc")), detail=st.text()),
    unique_by=lambda cell: cell.id,
    max_size=8,
)


@seeded
@given(cell_lists, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_what_is_written_is_read_back_however_it_was_saved(tmp_path_factory, cells, encoding):
    path = tmp_path_factory.mktemp("files") / "报告 1.json"
    baseline = updated(Baseline(), Origin.of(matrix(cells)), cells)
    for written, read, expected in (
        (encode(baseline), read_baseline, baseline),
        (storage.encode(matrix(cells)), storage.read_matrix, matrix(cells)),
    ):
        path.write_bytes(written.decode().replace("\n", "\r\n").encode(encoding))
        assert read(path) == expected


@seeded
@given(cell_lists, cell_lists)
def test_an_updated_baseline_tolerates_its_run_and_keeps_the_rest(earlier, later):
    old = Baseline(cells={c.id: Entry(c.status, reason="why") for c in earlier})
    new = updated(old, Origin(), later)
    gate = Gate("base.json", new.cells)
    assert not [c for c in later if gate.regression(c) or gate.improvement(c)]
    assert all(new.cells[key].reason == "why" for key in old.cells)
    assert all(new.cells[key] == old.cells[key] for key in old.cells.keys() - {c.id for c in later})
    assert encode(updated(new, Origin(), later[::-1])) == encode(new)


@seeded
@given(cell_lists, st.integers(1, 4), st.randoms(use_true_random=False))
def test_any_split_in_any_order_merges_into_the_whole(cells, count, random):
    owners = [random.randrange(count) for _ in cells]
    hands = [[c for c, owner in zip(cells, owners, strict=True) if owner == n] for n in range(count)]
    parts = [(f"part{n}", matrix(hand, f"{n + 1}/{count}")) for n, hand in enumerate(hands)]
    random.shuffle(parts)
    assert merge(parts) == matrix(cells)


@seeded
@given(st.data())
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("files") / "damaged.json"
    for sample, read in (("baseline-v1.json", read_baseline), ("matrix-v1.json", storage.read_matrix)):
        whole = (Path(__file__).parent / "samples" / sample).read_bytes()
        start, length = data.draw(st.integers(0, len(whole))), data.draw(st.integers(0, 40))
        rubbish = data.draw(st.binary(max_size=8) | st.sampled_from([b'"', b"\\ud800", b"[" * 99, b"1e999", b"NaN"]))
        path.write_bytes(whole[:start] + rubbish + whole[start + length :])
        try:
            message = str(read(path) and path)
        except SetupError as error:
            message = str(error)
        assert "damaged.json" in message


@pytest.mark.parametrize(
    ("entry", "now", "regression"),
    [
        (Entry("mismatch"), cell(status="crash"), "crash, where b has mismatch"),
        (Entry("crash"), cell(status="mismatch"), ""),
        (Entry(["pass", "crash"]), cell(status="crash"), ""),
        (Entry(["pass", "crash"]), cell(status="mismatch"), "mismatch, where b has pass or crash"),
        (Entry("pass"), cell(status="not_applicable"), "not_applicable, where b has pass"),
        (Entry("crash"), cell(status="not_run"), "it was planned, and did not run"),
        (Entry("pass", "fallback", ["a"]), cell(fallback_ops="ab"), "new CPU fallback b, not in b"),
        (Entry("pass"), cell(fallback_ops="a"), ""),
        (None, cell(status="leak"), "leak, and not in b"),
        (None, cell(status="unsupported"), ""),
    ],
)
def test_what_counts_as_a_regression(entry, now, regression):
    assert Gate("b", {now.id: entry} if entry else {}).regression(now) == regression


def test_the_saved_sample_opens_and_is_written_back_unchanged(tmp_path):
    sample = Path(__file__).parent / "samples/baseline-v1.json"
    baseline = read_baseline(sample)
    assert baseline.cells["ops/cat/float32/forward"].statuses == ["pass", "crash"]
    write_baseline(baseline, tmp_path / "new/copy.json")
    assert (tmp_path / "new/copy.json").read_bytes() == sample.read_bytes()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 1, "kind": "baseline", "cells": {"a": {"status": "fine"}}}', "cell a: Invalid enum"),
        ('{"format_version": 1, "kind": "baseline", "cells": {"a": {"status": "pass", "why": ""}}}', "`why`"),
        ('{"format_version": 4, "kind": "baseline"}', "Upgrade pytest-amdgpu"),
        ('{"format_version": 1, "cells": []}', "is a matrix, not a baseline"),
        ('{"cells": {\n"a": 1,\n"a": 2}}', 'line 3, column 1: the key "a" is there twice'),
        ('{"cells": {\n<<<<<<< HEAD\n', "line 2, column 1: a merge-conflict marker"),
        ('{"cells": {"a', "cut short"),
        ("[" * 100_000, "nested more than 64 deep"),
    ],
    ids=range(8),
)
def test_a_bad_baseline_is_refused_and_left_alone(pytester, text, message):
    path = pytester.makefile(".json", base=text)
    result = pytester.runpytest("--amd-backend=cpu", "--amd-baseline=base.json", "--amd-update-baseline")
    assert (result.ret, path.read_text()) == (4, text.strip())
    assert "base.json" in result.stderr.str()
    assert message in result.stderr.str()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (matrix([cell("b")], "3/3"), "shard 2/3 is missing"),
        (matrix([cell("b")], "1/3"), "both are shard 1/3"),
        (matrix([cell("a")], "2/3"), "both have ops/a/float32/forward"),
        (matrix([], "2/3", environment=msgspec.structs.replace(ENVIRONMENT, torch="2.8")), "torch ('2.9.0' and '2.8')"),
        (matrix([cell("b", "not_run")], "2/3", complete=False), "two is incomplete: ops/b/float32/forward did not"),
    ],
)
def test_merge_refuses_by_name(second, message):
    with pytest.raises(SetupError) as refusal:
        merge([("one", matrix([cell("a")], "1/3")), ("two", second)])
    assert message in str(refusal.value)


def test_the_baseline_has_one_sorted_cell_a_line_and_no_timings():
    cells = [cell("b", metrics={"step_seconds": 1.5}), cell("a")]
    lines = encode(updated(Baseline(), Origin.of(matrix(cells)), cells)).decode().splitlines()
    assert [json.loads(f"{{{line.rstrip(',')}}}") for line in lines[3:-1]] == [
        {f"ops/{name}/float32/forward": {"status": "pass", "placement": "device"}} for name in "ab"
    ]
