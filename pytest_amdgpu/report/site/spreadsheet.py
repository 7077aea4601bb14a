"""Every cell of every run as CSV. Each row names its evidence, since rows get sorted and copied on their own."""

import csv
import io
from collections.abc import Iterable

from pytest_amdgpu.report.html_data import placement_of
from pytest_amdgpu.report.site.runs import Run
from pytest_amdgpu.report.text import printable
from pytest_amdgpu.results.document import Cell, Matrix
from pytest_amdgpu.results.fallbacks import ops_on_cpu
from pytest_amdgpu.results.support import supports, verdict

_RUN_HEADINGS = ("run", "backend", "device_name", "driver", "torch", "evidence", "complete", "date")
_CELL_HEADINGS = ("id", "suite", "name", "dtype", "phase", "status", "placement", "fallback_ops", "category", "detail")
_OP_HEADINGS = ("op_support", "op_conditions")


def heading() -> bytes:
    """Returns the CSV's row of column names."""
    return _encode([(*_RUN_HEADINGS, *_CELL_HEADINGS, *_OP_HEADINGS)])


def rows(run: Run, matrix: Matrix) -> bytes:
    """Returns a line of CSV for each cell of one run."""
    found = run.environment
    about = (run.key, found.backend, found.device_name, found.driver, found.torch, run.evidence)
    shared = [*map(_as_text, about), str(run.is_whole).lower(), run.date]

    of_ops = supports(matrix)

    def of_op(cell: Cell) -> tuple[str, str]:
        return (of_ops[cell.name].level, of_ops[cell.name].sentence) if cell.traits.is_catalogue else ("", "")

    def row(texts: Iterable[str]) -> list[str]:
        return [*shared, *map(_as_text, texts)]

    return _encode(
        row(
            [
                *(cell.id, cell.suite, cell.name, cell.dtype, cell.phase),
                verdict(cell, run.evidence),
                placement_of(cell),
                " ".join(ops_on_cpu(cell)),
                cell.category,
                cell.detail.strip().partition("\n")[0],
                *of_op(cell),
            ]
        )
        for cell in matrix.cells
    )


def _as_text(text: str) -> str:
    """A spreadsheet runs what starts like a formula, and in some languages it splits at semicolons."""
    if not text.isprintable():
        text = printable(text)
    if ";" in text:
        return ";".join(map(_as_text, text.split(";")))
    return f"'{text}" if text.lstrip(' "').startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) else text


def _encode(table: Iterable[Iterable[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(table)
    return text.getvalue().encode()
