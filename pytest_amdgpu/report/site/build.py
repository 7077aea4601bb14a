"""Builds the site, one matrix at a time."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from pytest_amdgpu.report.own_files import MATRIX_HTML
from pytest_amdgpu.report.site import badge, index, markdown, spreadsheet
from pytest_amdgpu.report.site.columns import Column, columns_of
from pytest_amdgpu.report.site.details import Details, detail_files, details_of
from pytest_amdgpu.report.site.output import drafting
from pytest_amdgpu.report.site.runs import Run, summarise
from pytest_amdgpu.results.document import Matrix, json_schema
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.privacy import anonymous
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.storage import MATRIX_JSON, encode

DEFAULT_TITLE = "PyTorch op support"
_SCHEMA = "matrix.schema.json"


def build(matrices: Iterable[Matrix], folder: Path, title: str = DEFAULT_TITLE) -> list[Column]:
    """Pass a generator, so that each matrix is freed before the next is read. There must be at least one."""
    runs: dict[str, Run] = {}
    with drafting(folder) as draft:
        with (draft / "matrix.csv").open("wb") as table:
            table.write(spreadsheet.heading())
            for matrix in map(anonymous, map(as_far_as_shown, matrices)):
                encoded = encode(matrix)
                found = findings(matrix)
                run = summarise(matrix, found, encoded)
                if runs.setdefault(run.key, run) is run:  # a file given twice is still one run
                    table.write(spreadsheet.rows(run, matrix))
                    _write_run(run, details_of(matrix, found), encoded, draft / "runs" / run.key)
        columns = columns_of(runs.values())
        files = {
            "index.html": index.render_site(columns, title),
            "index.json": _listing(columns),
            "matrix.md": markdown.render(columns, title),
            _SCHEMA: json.dumps(json_schema(), indent=1),
            "badge.svg": badge.render(columns[0]),
            **{f"badges/{column.key}.svg": badge.render(column) for column in columns},
        }
        (draft / "badges").mkdir()
        for name, text in files.items():
            (draft / name).write_bytes(text.encode(errors="replace"))
    return columns


def _write_run(run: Run, details: Details, encoded: bytes, folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / MATRIX_JSON).write_bytes(encoded)
    for name, text in ((MATRIX_HTML, index.render_run(run, details, "../../index.html")), *detail_files(details)):
        (folder / name).write_bytes(text.encode())


def _listing(columns: Sequence[Column]) -> str:
    environments = [
        {
            "key": column.key,
            "environment": msgspec.to_builtins(column.environment),
            "evidence": column.runs[-1].evidence,
            "label": column.label,
            "complete": column.is_whole,
            "cells": len(column.results),
            "totals": column.totals,
            "ops": column.levels,
            "fallbacks": column.fallback_count,
            "badge": f"badges/{column.key}.svg",
            "runs": [{"started": run.info.started, "matrix": f"runs/{run.key}/{MATRIX_JSON}"} for run in column.runs],
        }
        for column in columns
    ]
    return json.dumps({"format_version": 1, "kind": "site index", "schema": _SCHEMA, "columns": environments}, indent=1)
