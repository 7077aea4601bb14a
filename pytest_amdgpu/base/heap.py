"""glibc's heap, where there is one: how much of it is in use, and whether what is not goes back to the system."""

import ctypes
import math
import sys
from typing import Any

import psutil

_BYTES_BETWEEN_LOOKS, _MOST_WASTED_BYTES = 32 << 20, 128 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USUAL_LARGEST_BLOCK, _LARGEST_KEPT_BLOCK = 32 << 20, 256 << 20


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_mallinfo = getattr(_libc, "mallinfo2", None)
if _mallinfo:
    _mallinfo.restype = _MallocInfo


def bytes_in_use() -> int | None:
    """Unlike the resident size, they show a leak into a fragmented heap."""
    if _mallinfo is None:
        return None
    info = _mallinfo()
    return int(info.uordblks + info.hblkhd)


def keep_large_blocks(keeps: bool) -> None:
    """glibc maps fresh pages for each large tensor, and their first use takes longer than most kernels do."""
    if _mallinfo:
        largest = _LARGEST_KEPT_BLOCK if keeps else _USUAL_LARGEST_BLOCK
        _libc.mallopt(_M_MMAP_THRESHOLD, largest)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * largest)
        if not keeps:
            _libc.malloc_trim(0)


class _Trimmer:
    """A freed tensor's block is just too small for another aligned one of its size, so passing copies pile up."""

    def __init__(self) -> None:
        self._copied = 0
        self._least_waste = math.inf

    def note_copy(self, size: int) -> None:
        """Call it for each tensor that is copied to the host. Now and then it gives such blocks back to the system."""
        self._copied += size
        if _mallinfo is None or self._copied < _BYTES_BETWEEN_LOOKS:
            return
        self._copied, waste = 0, _waste()
        self._least_waste = min(self._least_waste, waste)
        if waste > self._least_waste + _MOST_WASTED_BYTES:
            _libc.malloc_trim(0)
            self._least_waste = _waste()


def _waste() -> int:
    return int(psutil.Process().memory_info().rss) - (bytes_in_use() or 0)


note_copy = _Trimmer().note_copy
