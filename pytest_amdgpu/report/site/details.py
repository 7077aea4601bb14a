"""The files that hold the details of cells and findings. They are scripts, since a page in a folder can't fetch."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_amdgpu.report.html_data import cell_data, finding_details
from pytest_amdgpu.results.document import Cell, Matrix
from pytest_amdgpu.results.findings.finding import Finding

_CHUNKS = 16
Details = dict[str, list[dict[str, Any]]]
"""By the name of the file that a site keeps them in. A run's own page holds them itself."""


def chunk_of(cell: Cell) -> int:
    """Ops go by name, so that the cells of one row come together. The other suites, which are small, share one."""
    return zlib.crc32(cell.name.encode(errors="replace")) % _CHUNKS if cell.traits.is_catalogue else _CHUNKS


def details_of(matrix: Matrix, found: Sequence[Finding]) -> Details:
    """All that the app shows of a run beyond its marks."""
    details: Details = defaultdict(list)
    for cell in matrix.cells:
        details[f"cells-{chunk_of(cell)}"].append(cell_data(cell, matrix.evidence))
    return {**details, "findings": [finding_details(finding, matrix.evidence) for finding in found]}


def detail_files(details: Details) -> Iterator[tuple[str, str]]:
    """The name and the text of each file."""
    return ((f"{name}.js", _as_script(items)) for name, items in details.items())


def _as_script(items: list[dict[str, Any]]) -> str:
    # As a string, since in a script's own syntax a key `__proto__` would not be data.
    literal = json.dumps(json.dumps(items, separators=(",", ":"), allow_nan=False)).replace("<", "\\u003c")
    return f"document.currentScript.cellsJson = {literal};\n"
