"""Turns what the user typed after a command's options into the program to start."""

import contextlib
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.program import notebook
from pytest_amdgpu.program.messages import Program
from pytest_amdgpu.results.privacy import without_paths


def program_from(words: Sequence[str], steps: int | None = None) -> Program:
    """The words start with a script, a notebook, a command on the PATH, or `-m` and a module."""
    if re.fullmatch(r"python[\d.]*", words[0]) and not Path(words[0]).is_file():  # people paste their whole command
        if len(words) == 1:
            raise SetupError("python alone is no program. An example is `pytest-amdgpu check train.py`.")
        if words[1].startswith("-") and words[1] != "-m":
            return _command(sys.executable, "python", words[1:], steps)
        words = words[1:]
    first, *rest = words
    path = Path(first)
    if first == "-m":
        if not rest:
            raise SetupError("-m needs a module's name, as in `-m package.train`.")
        return Program(f"-m {rest[0]}", (sys.executable, *words), steps=steps)
    if path.suffix == ".ipynb" and path.is_file():
        notebook.code_cells(path)  # a bad one is refused before anything starts
        return Program(_relative(first), (sys.executable, "-m", notebook.__name__, *words), first, steps)
    if (path / "__main__.py").is_file() or (path.is_file() and not _is_a_command(path)):
        return Program(_relative(first), (sys.executable, *words), first, steps)
    if path.suffix == ".sh" and path.is_file() and (bash := shutil.which("bash")):
        return Program(_relative(first), (bash, *words), steps=steps)
    # Our own environment may not be the active one.
    found = shutil.which(first) or shutil.which(first, path=sysconfig.get_path("scripts"))
    if not found and not (path.is_file() and (found := shutil.which(str(path.absolute())))):
        raise SetupError(
            f"there is no script {first}, and no such command on the PATH. Give its path, or -m and a module."
        )
    return _command(found, Path(first).stem, rest, steps)


def _command(executable: str, name: str, arguments: Sequence[str], steps: int | None) -> Program:
    """A launcher is known by its script too, so that two of them can share a baseline."""
    script = next((word for word in arguments if word.endswith(".py") and os.path.isfile(word)), "")
    return Program(f"{name} {_relative(script)}" if script else name, (executable, *arguments), script, steps)


def _is_a_command(path: Path) -> bool:
    if path.suffix in (".sh", ".bat", ".cmd", ".exe"):
        return True
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.readline(200)
        return path.suffix != ".py" and os.access(path, os.X_OK) and start.startswith((b"#!", b"\x7fELF"))
    return False


def _relative(script: str) -> str:
    with contextlib.suppress(ValueError):
        return Path(script).resolve().relative_to(Path.cwd().resolve()).as_posix()
    return without_paths(Path(script).name)
