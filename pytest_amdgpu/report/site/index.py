"""index.html. It holds one character for each result; the details are in files that it loads when asked."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

from pytest_amdgpu.base.version import VERSION
from pytest_amdgpu.report import wording
from pytest_amdgpu.report.html_data import introduce_suites
from pytest_amdgpu.report.pages import render_page
from pytest_amdgpu.report.site.columns import Column, workload_rows
from pytest_amdgpu.report.site.details import chunk_of
from pytest_amdgpu.report.site.gaps import Gap
from pytest_amdgpu.report.site.runs import Kind, Run
from pytest_amdgpu.results.document import Cell

_SCRIPTS = (
    "site_data.js",
    "site_table.js",
    "site_grid.js",
    "site_suites.js",
    "site_models.js",
    "site_findings.js",
    "site_trend.js",
    "site_details.js",
    "site_main.js",
)
_FIRST_CODE, _ABSENT = ord("?"), " "
_T = TypeVar("_T", bound=Hashable)


class _Numbering(dict[_T, int]):
    def __missing__(self, item: _T) -> int:
        self[item] = len(self)
        return self[item]


def render(columns: Sequence[Column], reached: Mapping[str, set[str]], title: str) -> str:
    """`reached` has the ATen ops of each cell, in any run."""
    runs = [run for column in columns for run in column.runs]
    cells = {result.cell.id: result.cell for run in runs for result in run.results.values()}
    ids = sorted(cells, key=lambda cell_id: _reading_order(cells[cell_id]))
    position = {cell_id: index for index, cell_id in enumerate(ids)}
    kinds, ops, gaps, groups = _Numbering[Kind](), _Numbering[str](), _Numbering[Gap](), _Numbering[str]()
    suites = introduce_suites(cell.suite for cell in cells.values())
    data = {
        "filters": ["q", "status", "fallback", "category", "dtype", "differ", "finding"],
        "places": ["view", "columns", "cell", "run"],
        "suites": [{"name": name, "title": words[0], "explanation": words[1]} for name, words in suites.items()],
        "cells": [_cell_data(cells[cell_id], [ops[op] for op in sorted(reached[cell_id])]) for cell_id in ids],
        "columns": [_column_data(column, ids, position, kinds) for column in columns],
        "reports": [_reports(column, position, groups) for column in columns],
        "workloads": [
            {"name": key[0], "dtype": key[1], "standings": [_standing(c, key, position, kinds, gaps) for c in columns]}
            for key in workload_rows(columns)
        ],
        "first_code": _FIRST_CODE,
        "says_nothing": sorted(wording.SAYS_NOTHING),
    }
    data |= {"kinds": list(kinds), "ops": list(ops), "gaps": list(gaps), "groups": list(groups)}
    return render_page(
        "site.html.j2",
        _SCRIPTS,
        data,
        stylesheets=["site.css"],
        loads_scripts=True,
        title=title,
        version=VERSION,
        columns=columns,
        totals=wording.count_verdicts(kind.verdict for kind in kinds),
        has_partial=any(
            result.kind.is_partial
            for run in runs
            if run.evidence != "predicted" and not run.is_routing_only
            for result in run.results.values()
        ),
        has_broken=any(kind.is_broken for kind in kinds),
        op_count=max(column.op_count for column in columns),
        routing_caveat=wording.ROUTING_CAVEAT,
    )


def _reading_order(cell: Cell) -> tuple[str, bool, str, str]:
    """Private ops and dunder methods come last, or they would be all that the first screen shows."""
    return cell.suite, cell.name.startswith("_"), cell.name.lower(), cell.id


def _cell_data(cell: Cell, ops: list[int]) -> dict[str, Any]:
    names = {name: getattr(cell, name) for name in ("id", "suite", "name", "dtype", "phase", "category")}
    return {**names, "ops": ops, "chunk": chunk_of(cell)}


def _column_data(
    column: Column, ids: Sequence[str], position: Mapping[str, int], kinds: _Numbering[Kind]
) -> dict[str, Any]:
    number = {run.key: index for index, run in enumerate(column.runs)}
    latest = column.runs[-1]
    return {
        "key": column.key,
        "name": column.environment.device_name,
        "backend": column.environment.backend,
        "facts": column.facts,
        "label": column.label,
        "trusted": column.is_amd and column.is_whole,
        "date": column.date,
        "runs": [_run_data(run, ids, position, kinds) for run in column.runs],
        "older": {position[cell_id]: number[run.key] for cell_id, run in column.sources.items() if run is not latest},
        "trend": [
            {
                "totals": list(step.totals.items()),
                "fallbacks": step.fallback_count,
                "changes": step.difference
                and [
                    [position[change.new.id] for change in changes]
                    for changes in (step.difference.regressions, step.difference.fixes)
                ],
            }
            for step in (column.trend() if len(column.runs) > 1 else ())
        ],
    }


def _reports(column: Column, position: Mapping[str, int], groups: _Numbering[str]) -> list[dict[str, Any]]:
    """Of the runs that the column shows, the newest first."""
    return [
        {
            "run": run.key,
            "headline": run.headline,
            "findings": [
                [one.id, one.title, one.severity, groups[one.group], one.models, [position[id] for id in one.cells]]
                for one in column.findings_in(run)
            ],
        }
        for run in reversed(column.shown_runs)
    ]


def _run_data(run: Run, ids: Sequence[str], position: Mapping[str, int], kinds: _Numbering[Kind]) -> dict[str, Any]:
    results = run.results
    return {
        "key": run.key,
        "date": run.date,
        "depth": run.info.depth,
        "label": run.label,
        "whole": run.is_whole,
        "marks": "".join(chr(_FIRST_CODE + kinds[results[id].kind]) if id in results else _ABSENT for id in ids),
        "figures": {position[cell_id]: result.figures for cell_id, result in results.items() if result.figures},
    }


def _standing(
    column: Column, key: tuple[str, str], position: Mapping[str, int], kinds: _Numbering[Kind], gaps: _Numbering[Gap]
) -> dict[str, Any] | None:
    standing = column.standings.get(key)
    if standing is None:
        return None
    return {
        "kind": kinds[standing.kind],
        "words": standing.words,
        "changes": standing.changes,
        "cell": position[standing.cell_id],
        "gaps": [[gaps[gap], [position[hit.cell.id] for hit in hits]] for gap, hits in standing.gaps.items()],
    }
