"""Writes the report folder."""

import contextlib
import tempfile
from pathlib import Path

from pytest_amdgpu.errors import SetupError
from pytest_amdgpu.files import write_atomically
from pytest_amdgpu.matrix.document import Matrix
from pytest_amdgpu.matrix.storage import MATRIX_JSON, encode
from pytest_amdgpu.matrix.summary import script_path

MATRIX_HTML = "matrix.html"
SCRIPT_MARK = "# Written by pytest-amdgpu"


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else getattr(error, "strerror", error)
        raise SetupError(f"cannot write to the folder {folder}: {cause}. Choose another folder.") from None
    for name in (MATRIX_JSON, MATRIX_HTML):
        if (folder / name).is_dir():
            raise SetupError(f"cannot write {folder / name}: it is a folder. Move it, or choose another folder.")


def write(matrix: Matrix, folder: Path) -> None:
    from pytest_amdgpu.report.html import render

    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / MATRIX_JSON, encode(matrix))
        write_atomically(folder / MATRIX_HTML, render(matrix).encode())
        _write_scripts(matrix, folder)
    except OSError as error:
        raise SetupError(
            f"cannot write the report to {folder}: {error.strerror}. Free some space, close any program that has "
            f"the report open, or choose another folder.{_rescue(matrix)}"
        ) from None


def _write_scripts(matrix: Matrix, folder: Path) -> None:
    scripts = {folder / script_path(cell): cell.script for cell in matrix.cells if cell.script}
    for old in folder.glob("repro/*.py"):
        if old not in scripts and old.read_bytes().startswith(SCRIPT_MARK.encode()):
            old.unlink()
    for path, script in scripts.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(script, encoding="utf-8")


def _rescue(matrix: Matrix) -> str:
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(prefix="amd-matrix-", suffix=".json", delete=False) as file:
            file.write(encode(matrix))
        return f" The results are safe in {file.name}."
    return ""
