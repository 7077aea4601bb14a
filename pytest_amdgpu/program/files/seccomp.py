"""Holds each system call that would change a file until the undo log has seen it. Linux only.

The filter is inherited, so it covers native code and every child process, whatever its language. Reading costs nothing.
"""

import contextlib
import ctypes
import fcntl
import os
import platform
import re
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pytest_amdgpu.program.files.audit import change_by_opening


class _SystemCall(NamedTuple):
    change: str
    paths: tuple[tuple[int | None, int | None], ...]
    """For each path: which argument is its folder's descriptor, and which is the path."""
    flags: int | None = None
    """Which argument has the flags of `open`."""


_PATH, _PATH_AT, _TWO_PATHS, _TWO_PATHS_AT = ((None, 0),), ((0, 1),), ((None, 0), (None, 1)), ((0, 1), (2, 3))
_OPENAT2 = 437  # its flags are behind a pointer, where a filter can't look
_X86_64 = {
    2: _SystemCall("open", _PATH, flags=1),
    257: _SystemCall("open", _PATH_AT, flags=2),
    _OPENAT2: _SystemCall("open", _PATH_AT),
    85: _SystemCall("write", _PATH),  # creat
    76: _SystemCall("write", _PATH),  # truncate
    77: _SystemCall("write", ((0, None),)),  # ftruncate
    87: _SystemCall("delete", _PATH),  # unlink
    84: _SystemCall("delete", _PATH),  # rmdir
    263: _SystemCall("delete", _PATH_AT),  # unlinkat
    82: _SystemCall("move", _TWO_PATHS),  # rename
    264: _SystemCall("move", _TWO_PATHS_AT),  # renameat
    316: _SystemCall("move", _TWO_PATHS_AT),  # renameat2
    83: _SystemCall("create", _PATH),  # mkdir
    258: _SystemCall("create", _PATH_AT),  # mkdirat
    88: _SystemCall("create", ((None, 1),)),  # symlink
    266: _SystemCall("create", ((1, 2),)),  # symlinkat
    86: _SystemCall("link", _TWO_PATHS),  # link
    265: _SystemCall("link", _TWO_PATHS_AT),  # linkat
}

# From linux/seccomp.h, linux/filter.h, linux/audit.h, linux/prctl.h and linux/fcntl.h.
_SECCOMP, _SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 317, 1, 8, 32
_ALLOW, _NOTIFY, _CONTINUE = 0x7FFF0000, 0x7FC00000, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ARCH_X86_64, _SET_NO_NEW_PRIVS, _AT_FDCWD = 0xC000003E, 38, -100
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_LONGEST_PATH = 4096


def filter_this_thread() -> int | None:
    """Returns the descriptor that `serve` needs, or None where this can't be done. Other threads stay free."""
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if platform.machine() != "x86_64" or version < (5, 5) or not _may_read_children():
        return None
    libc, code = ctypes.CDLL(None), _filter()
    instructions = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(instructions))
    if os.geteuid():
        libc.prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    # Without that flag, a signal that arrives during a long copy would fail the program's call.
    flags = _NEW_LISTENER | (_WAIT_KILLABLE if version >= (5, 19) else 0)
    if (listener := libc.syscall(_SECCOMP, _SET_MODE_FILTER, flags, program)) < 0:
        libc.prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # a container's root needs it too
        listener = libc.syscall(_SECCOMP, _SET_MODE_FILTER, flags, program)
    return int(listener) if listener >= 0 else None


def _may_read_children() -> bool:
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    return not scope.exists() or int(scope.read_text()) < 2


def _filter() -> bytes:
    def instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, if_true, if_false, value)

    allow, notify = instruction(_RETURN, _ALLOW), instruction(_RETURN, _NOTIFY)
    code = [instruction(_LOAD, 4), instruction(_JUMP_IF_EQUAL, _ARCH_X86_64, 1), allow, instruction(_LOAD, 0)]
    for number, call in _X86_64.items():
        body = [notify]
        if call.flags is not None:
            body = [instruction(_LOAD, 16 + 8 * call.flags), instruction(_JUMP_IF_ANY, _WRITING, 0, 1), notify, allow]
        code += [instruction(_JUMP_IF_EQUAL, number, 0, len(body)), *body]
    return b"".join([*code, allow])


def serve(listener: int, announce: Callable[..., None]) -> None:
    """Answers the system calls that the filter holds back.

    Never returns. Each call goes ahead when `announce(change, *paths)` has returned.
    """

    def handle(identifier: int, thread: int, number: int, arguments: list[int]) -> None:
        try:
            change, paths = _describe(thread, number, arguments)
        except OSError:  # its process has died, or it gave a bad pointer
            change = ""
        if change:
            announce(change, *paths)
        with contextlib.suppress(OSError):
            fcntl.ioctl(listener, _SEND, struct.pack("=QqiI", identifier, 0, 0, _CONTINUE))

    # Until a call has been received a signal can fail it, so receiving does not wait for a copy.
    with ThreadPoolExecutor(1) as handler:
        while True:
            notification = bytearray(_NOTIFICATION.size)
            with contextlib.suppress(FileNotFoundError, InterruptedError):
                fcntl.ioctl(listener, _RECEIVE, notification)
                identifier, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
                handler.submit(handle, identifier, thread, number, arguments)


def _describe(thread: int, number: int, arguments: list[int]) -> tuple[str, list[str]]:
    call = _X86_64[number]
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:

        def path_at(folder: int | None, name: int | None) -> str:
            text = b"" if name is None else os.pread(memory.fileno(), _LONGEST_PATH, arguments[name])
            path = re.sub("^(/proc/self|/dev(?=/fd/))", f"/proc/{thread}", os.fsdecode(text.partition(b"\0")[0]))
            if os.path.isabs(path):
                return path
            descriptor = _AT_FDCWD if folder is None else ctypes.c_int(arguments[folder]).value
            base = os.readlink(f"/proc/{thread}/{'cwd' if descriptor == _AT_FDCWD else f'fd/{descriptor}'}")
            return os.path.join(base, path) if path else base

        change = call.change
        if number == _OPENAT2:
            change = change_by_opening(int.from_bytes(os.pread(memory.fileno(), 8, arguments[2]), "little"))
        elif call.flags is not None:
            change = change_by_opening(arguments[call.flags])
        return change, [path_at(*path) for path in call.paths]
