"""The line of the user's own code that led to a call."""

import contextlib
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from traceback import StackSummary
from types import FrameType

from pytest_amdgpu.results.privacy import without_paths

UNKNOWN_PLACE = "an unknown place"
_FIRST_FOLDER = Path.cwd()
_OURS = (str(Path(__file__).parents[1]) + os.sep, "<frozen", "<string>", "<eval_with_key>")
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts"))


def user_line() -> str:
    """Such as `AdamW.step (train.py:41)`: what the user's code called, and where."""
    return _innermost_line(user_path) or _innermost_line(_library_path) or UNKNOWN_PLACE


def user_place() -> str:
    """Names the file and line of the user's code that is running, as in `train.py:41`."""
    return _innermost_line(user_path, False) or _innermost_line(_library_path, False) or UNKNOWN_PLACE


def place_of(stack: StackSummary) -> tuple[str, str]:
    """The user's innermost line in a traceback, and its statement."""
    for path_of in (user_path, _library_path):
        if own := [frame for frame in stack if path_of(frame.filename)]:
            return f"{path_of(own[-1].filename)}:{own[-1].lineno}", own[-1].line or ""
    return "", ""


def line_within(folder: Path) -> str:
    """The same for code of our own, such as a workload's."""
    return (
        _innermost_line(lambda file: Path(file).name if file.startswith(f"{folder}{os.sep}") else "") or UNKNOWN_PLACE
    )


def _innermost_line(path_of: Callable[[str], str], with_method: bool = True) -> str:
    # Backward runs on a thread with no frames of the user's, while the main thread waits in `backward()`.
    for innermost in (sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)):
        called = ""
        for frame in _outwards(innermost):
            if path := path_of(frame.f_code.co_filename):
                place = f"{path}:{frame.f_lineno}"
                return f"{called} ({place})" if called else place
            called = (with_method and _method(frame)) or called
    return ""


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _method(frame: FrameType) -> str:
    name = frame.f_code.co_name
    if name not in ("step", "forward", "backward", "generate"):
        return ""
    owner = frame.f_locals.get("self")
    return name if owner is None else f"{type(owner).__name__}.{name}"


@cache
def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or an installed package, and not to the user's project."""
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)  # a build from source lies anywhere
    folders = (*_OURS, *_INSTALLED, *([os.path.dirname(torch_file) + os.sep] if torch_file else []))
    return file.startswith(folders) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


@cache
def user_path(file: str) -> str:
    """Empty for a file that is not the user's."""
    if is_installed(file):
        return ""
    for folder in (Path.cwd, lambda: _FIRST_FOLDER):  # Hydra moves to a new one
        with contextlib.suppress(ValueError, OSError):
            return Path(file).absolute().relative_to(folder()).as_posix()
    return without_paths(file)


@cache
def _library_path(file: str) -> str:
    """For a command such as `yolo`, whose code is all installed. Empty for torch's files, pytest's and ours."""
    *folders, inside = re.split(r"(?:site|dist)-packages/", Path(file).as_posix())
    return inside if folders and not inside.startswith(("torch/", "_pytest/", "pluggy/", "pytest")) else ""
