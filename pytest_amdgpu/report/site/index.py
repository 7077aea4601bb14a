"""The web app's page. It holds one character for each result, and a site's details are loaded when asked for.

A site's index.html has a column for each environment. A run's matrix.html has one column, and holds its details.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

from pytest_amdgpu.base.version import VERSION
from pytest_amdgpu.report import wording
from pytest_amdgpu.report.finding_text import section_of
from pytest_amdgpu.report.headline import ops_in_words
from pytest_amdgpu.report.html_data import introduce_suites
from pytest_amdgpu.report.pages import render_page
from pytest_amdgpu.report.site.columns import Column, workload_rows
from pytest_amdgpu.report.site.details import Details, chunk_of
from pytest_amdgpu.report.site.gaps import Gap
from pytest_amdgpu.report.site.runs import Kind, Run
from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.findings.finding import Finding
from pytest_amdgpu.results.summary import CAVEATS
from pytest_amdgpu.results.support import LEVELS

_FIRST_CODE, _ABSENT = ord("?"), " "
_T = TypeVar("_T", bound=Hashable)


class _Numbering(dict[_T, int]):
    def __missing__(self, item: _T) -> int:
        self[item] = len(self)
        return self[item]


def render_site(columns: Sequence[Column], title: str) -> str:
    """Returns index.html, which loads its details from the folder `runs` beside it."""
    return _render(columns, None, title=title, site="")


def render_run(run: Run, details: Details, site: str = "") -> str:
    """Returns one run's matrix.html. `site` is the address of the site that it is part of."""
    found, evidence = run.environment, f" ({run.evidence})" if run.evidence in CAVEATS else ""
    title = f"{found.device_name} · {found.backend} · PyTorch support{evidence}"
    return _render([Column([run])], details, title=title, site=site)


def _render(columns: Sequence[Column], details: Details | None, **context: str) -> str:
    runs = [run for column in columns for run in column.runs]
    cells: dict[str, Cell] = {}
    reached: dict[str, set[str]] = defaultdict(set)
    for result in (result for run in runs for result in run.results.values()):
        cells[result.cell.id] = result.cell
        reached[result.cell.id].update(result.aten_ops, result.cell.fallback_ops)
    ids = sorted(cells, key=lambda cell_id: _reading_order(cells[cell_id]))
    position = {cell_id: index for index, cell_id in enumerate(ids)}
    kinds, ops, gaps = _Numbering[Kind](), _Numbering[str](), _Numbering[Gap]()
    suites = introduce_suites(cell.suite for cell in cells.values())
    data = {
        "suites": [{"name": name, "title": words[0], "explanation": words[1]} for name, words in suites.items()],
        "cells": [_cell_data(cells[cell_id], [ops[op] for op in sorted(reached[cell_id])]) for cell_id in ids],
        "columns": [_column_data(column, ids, position, kinds) for column in columns],
        "workloads": [
            {"name": key[0], "dtype": key[1], "standings": [_standing(c, key, position, kinds, gaps) for c in columns]}
            for key in workload_rows(columns)
        ],
        "messages": _messages(columns, position),
        "levels": {level: words for level, words in LEVELS.items() if any(level in c.levels for c in columns)},
        "first_code": _FIRST_CODE,
        "details": details,
    }
    data |= {"kinds": list(kinds), "ops": list(ops), "gaps": list(gaps)}
    return render_page(
        data,
        is_site=details is None,
        version=VERSION,
        columns=columns,
        totals=wording.count_verdicts(kind.verdict for kind in kinds),
        has_partial=any(kind.is_partial for kind in kinds),
        has_broken=any(kind.is_broken for kind in kinds),
        culprits={kind.culprit for kind in kinds},
        **context,
    )


def _messages(columns: Sequence[Column], position: Mapping[str, int]) -> list[tuple[str, list[int]]]:
    """Each error's text, with the cells that have it in any column."""
    found: dict[str, set[int]] = defaultdict(set)
    for result in (result for column in columns for result in column.results):
        for message in result.messages:
            found[message].add(position[result.cell.id])
    return [(message, sorted(positions)) for message, positions in found.items()]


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
        "evidence": latest.evidence,
        "arch": column.environment.arch,
        "date": column.date,
        "headline": column.headline,
        "caveats": [caveat for caveat in column.caveats if caveat not in CAVEATS.values()],  # its label has those
        "ops_in_words": ops_in_words(column.levels),
        "supports": [[name, support.level, support.sentence] for name, support in column.supports.items()],
        "targets": [target._asdict() for target in column.targets],
        "findings": [_finding_data(finding, number[run.key], position) for run, finding in column.findings],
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


def _finding_data(finding: Finding, run: int, position: Mapping[str, int]) -> dict[str, Any]:
    """What a list of findings shows. The rest is among the details of its run."""
    names = ("id", "title", "severity", "origin", "models", "real_models", "advice", "is_advice_verified", "kernels")
    return {name: getattr(finding, name) for name in names} | {
        "run": run,
        "group": section_of(finding),
        "cells": [position[cell_id] for cell_id in finding.cells],
    }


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
        "notes": {position[cell_id]: result.notes for cell_id, result in results.items() if result.notes},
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
