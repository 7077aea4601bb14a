"""Tells the files that we wrote from the user's, by their content. A report's folder may be a whole project."""

import contextlib
import re
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.storage import MATRIX_JSON, read_matrix
from pytest_amdgpu.results.summary import script_path

MATRIX_HTML = "matrix.html"
JOURNAL = "journal.jsonl"
SCRIPTS = "repro"
EARLIER = "earlier"

_MATRIX_START = re.compile(rb'\s*\{\s*"format_version":\s*\d+,\s*"complete":')
_PAGE_FOOTER = b"<footer>Made by pytest-amdgpu"
_JOURNAL_START = b'{"type":"Began"'


def saved_matrix(path: Path) -> Matrix | None:
    """Loads the matrix at a path, or returns None if there is none that can be read."""
    with contextlib.suppress(SetupError):
        return read_matrix(path) if path.is_file() else None
    return None


def is_matrix(path: Path) -> bool:
    """Whether a file is a matrix of ours, even one that is cut short or is of a later format."""
    return bool(_MATRIX_START.match(_start_of(path)) or saved_matrix(path))


def is_page(path: Path) -> bool:
    """Whether a file is an HTML page that this tool wrote."""
    return _PAGE_FOOTER in _start_of(path, 1 << 28)


def is_journal(path: Path) -> bool:
    """A power cut may have left only some of its first line, or zeros."""
    return path.is_file() and _JOURNAL_START.startswith(_start_of(path).strip(b"\0\n")[: len(_JOURNAL_START)])


def _start_of(path: Path, size: int = 200) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(min(size, path.stat().st_size))


def unchanged_scripts(folder: Path, matrix: Matrix | None) -> list[str]:
    """The matrix's scripts that are in the folder as we wrote them. One that was edited is the user's."""
    scripts = {script_path(cell): cell.script for cell in matrix.cells if cell.script} if matrix else {}
    return [name for name, script in scripts.items() if _holds(folder / name, script)]


def _holds(path: Path, text: str) -> bool:
    with contextlib.suppress(OSError):
        return path.is_file() and path.read_bytes().splitlines() == text.encode().splitlines()
    return False


def require_free(folder: Path) -> None:
    """Makes sure that a report would overwrite none of the user's files, and otherwise raises SetupError."""
    tests = {MATRIX_JSON: is_matrix, MATRIX_HTML: is_page, JOURNAL: is_journal}
    for name, is_ours in (tests | dict.fromkeys((SCRIPTS, EARLIER), Path.is_dir)).items():
        path = folder / name
        try:
            if not path.exists() or is_ours(path):
                continue
            cause = "it is a folder" if path.is_dir() else "it is not a file that pytest-amdgpu wrote"
        except OSError as error:
            cause = str(error.strerror)
        raise SetupError(f"cannot write {path}: {cause}. Move it, or choose another folder.")
