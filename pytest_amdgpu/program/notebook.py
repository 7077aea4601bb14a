"""Runs a notebook's cells in order, as a program. The notebook itself is not changed."""

import ast
import asyncio
import importlib.util
import inspect
import linecache
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import decode_text

_INSTALLS = re.compile(
    r"^(\s*)[!%]\s*(?:sudo |uv |\S*python\S* -m |\{sys\.executable\} -m )*(?:pip3?|conda|mamba|apt|apt-get)\b"
    r"(?:.*\\\n)*.*",
    re.MULTILINE,
)
_NEEDS_IPYTHON = re.compile(r"^\s*[!%]\w|^%%|\bget_ipython\(|\bdisplay\(", re.MULTILINE)


class _Output(msgspec.Struct):
    ename: str = ""
    """The name of the exception, if the cell raised one."""


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str] = ""
    outputs: list[_Output] = []

    @property
    def text(self) -> str:
        return "".join(self.source)


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def code_cells(path: Path) -> dict[int, _Cell]:
    """Reads a notebook's code cells, keyed by their number among all its cells, from 1."""
    try:
        cells = msgspec.json.decode(decode_text(path.read_bytes()), type=_Notebook).cells
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(
            f"{path} can't be read as a notebook: {error}. Open it in Jupyter, and save it again."
        ) from None
    code = {number: cell for number, cell in enumerate(cells, 1) if cell.cell_type == "code"}
    if not _has_ipython() and any(_NEEDS_IPYTHON.search(_INSTALLS.sub("", cell.text)) for cell in code.values()):
        raise SetupError(f"{path} uses IPython's commands. Install it with `pip install ipython`.")
    return code


def _has_ipython() -> bool:
    return importlib.util.find_spec("IPython") is not None


def _leave_out(install: re.Match[str]) -> str:
    """It would change the user's environment, and might replace the build of torch that is being checked."""
    print(f"pytest-amdgpu: not run, since it changes what is installed: {install[0].strip()}")
    return f"{install[1]}pass" + "\n" * install[0].count("\n", len(install[1]))


def _translator(main: ModuleType, settings: str) -> Callable[[str], str]:
    """Starts IPython, and returns its way of turning a cell into Python."""
    from IPython.core.interactiveshell import InteractiveShell

    class Shell(InteractiveShell):  # type: ignore[misc]
        def init_history(self) -> None:
            self.config.HistoryManager.enabled = False  # its database would outlive the temporary folder
            super().init_history()

        def enable_matplotlib(self, gui: object = None) -> tuple[None, str]:
            return None, "agg"

    excepthook = sys.excepthook
    shell = Shell.instance(user_module=main, ipython_dir=settings)
    sys.excepthook = excepthook
    translate: Callable[[str], str] = shell.transform_cell
    return translate


def main() -> None:
    path = Path(sys.argv.pop(1)).absolute()
    cells = code_cells(path)
    os.chdir(path.parent)  # as Jupyter does
    sys.path[0] = str(path.parent)
    os.environ.setdefault("MPLBACKEND", "agg")  # a window would wait to be closed
    module = sys.modules["__main__"] = ModuleType("__main__")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as settings:
        translate = _translator(module, settings) if _has_ipython() else str
        for number, cell in cells.items():
            name, source = f"{path} cell {number}", _INSTALLS.sub(_leave_out, cell.text)
            linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
            code = compile(translate(source), name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            try:
                result: Any = eval(code, vars(module))
                if inspect.iscoroutine(result):
                    asyncio.run(result)
            except Exception as error:  # tutorials show errors on purpose
                if not any(output.ename == type(error).__name__ for output in cell.outputs):
                    raise
                print(f"pytest-amdgpu: cell {number} raised {type(error).__name__}, as its saved output shows.")


if __name__ == "__main__":
    _this_module = sys.modules["__main__"]  # its globals have to outlive its place in sys.modules
    main()
