"""The summary in pytest-html's report."""

import os
from html import escape
from pathlib import Path
from urllib.parse import quote

from pytest_amdgpu.report import terminal
from pytest_amdgpu.report.own_files import MATRIX_HTML
from pytest_amdgpu.results.document import Matrix


def summary(matrix: Matrix, folder: Path, page: Path) -> str:
    """Returns the run's summary as HTML, with a link to its matrix.

    pytest-html inserts this as it is, so all text is escaped here.
    """
    try:
        link = quote(Path(os.path.relpath(folder / MATRIX_HTML, page.parent)).as_posix())
    except ValueError:  # on another Windows drive
        link = (folder / MATRIX_HTML).as_uri()
    text = escape("\n".join(terminal.summary(matrix, None)))
    return f'<h3>amdgpu</h3><pre>{text}</pre><p><a href="{link}">Open the op-support matrix</a></p>'
