"""A matrix as a file."""

from collections import Counter
from pathlib import Path

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import read_document
from pytest_amdgpu.results.document import FORMAT_VERSION, Cell, Matrix
from pytest_amdgpu.results.false_alarms import with_false_alarms_marked
from pytest_amdgpu.results.migration import migrated
from pytest_amdgpu.results.origins import with_inferred_origins

MATRIX_JSON = "matrix.json"


def read_matrix(path: Path) -> Matrix:
    """Takes the file or its report folder."""
    if path.is_dir():
        path /= MATRIX_JSON
    matrix = with_inferred_origins(migrated(read_document(path, "matrix", Matrix, FORMAT_VERSION)))
    matrix = with_false_alarms_marked(matrix)
    for cell_id, count in Counter(cell.id for cell in matrix.cells).most_common(1):
        if count > 1:
            raise SetupError(f"{path}: the cell {cell_id} is there {count} times. Keep one.")
    if matrix.complete and any(cell.status == "not_run" for cell in matrix.cells):
        return msgspec.structs.replace(matrix, complete=False)
    return matrix


def encode(matrix: Matrix) -> bytes:
    """JSON with one cell a line, which suits diff and grep."""
    head = msgspec.json.encode(msgspec.structs.replace(matrix, cells=[])).removesuffix(b"]}")
    return head + b"\n" + b",\n".join(map(_encode_cell, matrix.cells)) + b"\n]}\n"


def _encode_cell(cell: Cell) -> bytes:
    """Every problem states its origin, so that a reader needs to know no default."""
    problems = [msgspec.structs.asdict(problem) for problem in cell.problems]
    return msgspec.json.encode(msgspec.structs.asdict(cell) | {"problems": problems})
