"""Writes the report folder."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import write_together
from pytest_amdgpu.report.own_files import MATRIX_HTML, require_free, saved_matrix, unchanged_scripts
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.storage import MATRIX_JSON, encode
from pytest_amdgpu.results.summary import script_path

_LOCK = ".pytest-amdgpu.lock"
SCRIPT_MARK = "# Written by pytest-amdgpu"


def claim(folder: Path) -> Callable[[], None]:
    """Keeps other runs out of a folder that can be written. Returns the function that lets go of it."""
    is_new = not os.path.exists(folder)
    lock = filelock.FileLock(folder / _LOCK, timeout=0)  # the system lets go of it if this process is killed
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        with contextlib.suppress(NotImplementedError):  # some network drives have no locks
            lock.acquire()
    except filelock.Timeout:
        raise SetupError(f"another run is writing to {folder}. Wait for it, or give this one another folder.") from None
    except (OSError, ValueError) as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else getattr(error, "strerror", error)
        raise SetupError(f"cannot write to the folder {folder}: {cause}. Choose another folder.") from None

    def release() -> None:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if it is empty

    try:
        require_free(folder)
    except SetupError:
        release()
        raise
    return release


def write(matrix: Matrix, folder: Path) -> list[Path]:
    """Returns the scripts that were not written, since a file of the user's has their name."""
    from pytest_amdgpu.report.html import render

    try:
        folder.mkdir(parents=True, exist_ok=True)
        replaced = unchanged_scripts(folder, saved_matrix(folder / MATRIX_JSON))
        write_together({folder / MATRIX_HTML: render(matrix).encode(), folder / MATRIX_JSON: encode(matrix)})
        for name in replaced:
            (folder / name).unlink()
        return _write_scripts(matrix, folder)
    except OSError as error:
        raise SetupError(
            f"cannot write the report to {folder}: {error.strerror}. Free some space, close any program that has "
            f"the report open, or choose another folder.{rescue(matrix)}"
        ) from None


def _write_scripts(matrix: Matrix, folder: Path) -> list[Path]:
    scripts = {folder / script_path(cell): cell.script for cell in matrix.cells if cell.script}
    in_the_way = {path for path in scripts if os.path.lexists(path)}
    for path in scripts.keys() - in_the_way:
        path.parent.mkdir(exist_ok=True)
        path.write_text(scripts[path], encoding="utf-8")
    return sorted(in_the_way - {folder / name for name in unchanged_scripts(folder, matrix)})


def rescue(matrix: Matrix) -> str:
    """Saves a matrix to a temporary file, and returns a sentence that says where, or "" if that fails too."""
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(prefix="amd-matrix-", suffix=".json", delete=False) as file:
            file.write(encode(matrix))
        return f" The results are safe in {file.name}."
    return ""
