"""Announces a Python process's changes to files from inside it, where system calls can't be held, as on Windows.

Python's audit events cover `open`, `os`, `shutil` and all that is built on them. Libraries that write from native code
are wrapped. This runs in any Python that the program starts, so it needs only the standard library.
"""

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from pytest_amdgpu.base.import_hooks import after_import

ADDRESS = "PYTEST_AMDGPU_UNDO_LOG"
"""The variable that says where the undo log listens."""
_LARGEST_NAMED_BY_A_COMMAND = 256 << 20
_NATIVE_WRITERS = {
    # The module; in it, the function; and the position and name of the argument with the path.
    "torch.serialization": ("_open_zipfile_writer_file.__init__", 1, "name"),
    "torch.jit._script": ("RecursiveScriptModule.save", 1, "f"),
    "safetensors": ("serialize_file", 1, "filename"),
    "cv2": ("imwrite", 0, "filename"),
    "h5py._hl.files": ("make_fid", 0, "name"),
    "pyarrow.parquet.core": ("ParquetWriter.__init__", 1, "where"),
}
_WORD = re.compile(r'"([^"]+)"|([^\s"<>|&;=]+)')


def change_by_opening(flags: int) -> str:
    """The undo log's name for what these flags of `open` allow. It is empty for reading."""
    if flags & os.O_EXCL and flags & os.O_CREAT:
        return "create"
    if flags & os.O_TRUNC:
        return "write"
    if flags & (os.O_WRONLY | os.O_RDWR):
        return "append" if flags & os.O_APPEND else "update"
    return "create" if flags & os.O_CREAT else ""


def install(address: str) -> None:
    """Reports this process's changes to files to the listener at `address`, for the rest of the process."""
    from multiprocessing.connection import Client

    thread = threading.local()

    def announce(change: str, *paths: object) -> None:
        if not change or not all(isinstance(path, str | bytes | os.PathLike) for path in paths):
            return
        if getattr(thread, "is_announcing", False):
            return
        words = [change, *(os.path.join(os.getcwd(), os.fsdecode(path)) for path in paths)]  # type: ignore[arg-type]
        thread.is_announcing = True
        try:
            # The log has gone only if the program has ended by itself, and left this process running.
            with contextlib.suppress(OSError, EOFError), Client(address) as log:
                log.send_bytes(os.fsencode("\0".join(words)))
                log.recv_bytes()
        finally:
            thread.is_announcing = False

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            for change in _EVENTS[event](*arguments):
                announce(*change)

    sys.addaudithook(hear)
    for module, writer in _NATIVE_WRITERS.items():
        after_import(module, functools.partial(_wrap, announce, *writer))


def _wrap(announce: Callable[..., None], function: str, position: int, keyword: str, module: ModuleType) -> None:
    class_name, _, name = function.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    if not (original := getattr(owner, name, None)):
        return

    @functools.wraps(original)
    def write(*args: Any, **kwargs: Any) -> Any:
        is_h5py_reading = name == "make_fid" and args[1] == "r"
        if not is_h5py_reading:
            announce("write", args[position] if position < len(args) else kwargs.get(keyword))
        return original(*args, **kwargs)

    setattr(owner, name, write)


def _at(path: Any, folder: int | None) -> Any:
    """`shutil.rmtree` names each file by its folder's descriptor, on the systems that can."""
    if folder is None or folder < 0:
        return path
    if sys.platform == "darwin":
        import fcntl

        return os.path.join(os.fsdecode(fcntl.fcntl(folder, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")), path)
    return os.path.join(f"/proc/{os.getpid()}/fd/{folder}", os.fsdecode(path))


def _named_by(command: Any, folder: Any = None) -> Iterator[tuple[str, str]]:
    """We can't see into a program that is not Python, so any file that its command line names may change."""
    text = command if isinstance(command, str | bytes | os.PathLike) else " ".join(map(os.fsdecode, command))
    words = [quoted or plain for quoted, plain in _WORD.findall(os.fsdecode(text))]
    if words and not os.path.basename(words[0]).lower().startswith("python"):
        for path in (os.path.join(os.fsdecode(folder or ""), word) for word in words[1:]):
            if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_NAMED_BY_A_COMMAND:
                yield "write", path


_EVENTS: dict[str, Callable[..., Any]] = {
    "open": lambda path, mode, flags: [(change_by_opening(flags), path)],
    "os.truncate": lambda path, length: [("write", path)],
    "os.remove": lambda path, folder: [("delete", _at(path, folder))],
    "os.rmdir": lambda path, folder: [("delete", _at(path, folder))],
    "os.rename": lambda source, path, origin, folder: [("move", _at(source, origin), _at(path, folder))],
    "os.mkdir": lambda path, mode, folder: [("create", _at(path, folder))],
    "os.symlink": lambda target, path, folder: [("create", _at(path, folder))],
    "os.link": lambda source, path, origin, folder: [("link", _at(source, origin), _at(path, folder))],
    "_winapi.CopyFile2": lambda source, path, flags: [("write", path)],
    "sqlite3.connect": lambda path: [("update", path)],
    "os.system": _named_by,
    "subprocess.Popen": lambda executable, command, folder, variables: _named_by(command, folder),
}
