"""The files that hold the details of cells and findings. They are scripts, since a page in a folder can't fetch."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_amdgpu.report.html_data import cell_data, findings_data
from pytest_amdgpu.results.document import Cell, Matrix
from pytest_amdgpu.results.findings.finding import Finding

_CHUNKS = 16


def chunk_of(cell: Cell) -> int:
    """By name, so that the cells of one row come together."""
    return zlib.crc32(cell.name.encode()) % _CHUNKS


def detail_files(matrix: Matrix, found: Sequence[Finding]) -> Iterator[tuple[str, str]]:
    chunks: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for cell in matrix.cells:
        chunks[chunk_of(cell)].append(cell_data(cell, matrix.evidence))
    for number, cells in chunks.items():
        yield f"cells-{number}.js", _as_script(cells)
    yield "findings.js", _as_script(findings_data(found, matrix.evidence))


def _as_script(items: list[dict[str, Any]]) -> str:
    # As a string, since in a script's own syntax a key `__proto__` would not be data.
    literal = json.dumps(json.dumps(items, separators=(",", ":"), allow_nan=False)).replace("<", "\\u003c")
    return f"document.currentScript.cellsJson = {literal};\n"
