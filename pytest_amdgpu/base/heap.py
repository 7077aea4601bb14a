"""glibc's heap, where there is one: how much of it is in use, and giving back what is not."""

import ctypes
import math
import sys

import psutil

_BYTES_BETWEEN_LOOKS, _MOST_WASTED_BYTES = 32 << 20, 128 << 20


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
if _mallinfo:
    _mallinfo.restype = _MallocInfo


def bytes_in_use() -> int | None:
    """Unlike the resident size, they show a leak into a fragmented heap."""
    if _mallinfo is None:
        return None
    info = _mallinfo()
    return int(info.uordblks + info.hblkhd)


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
            ctypes.CDLL(None).malloc_trim(0)
            self._least_waste = _waste()


def _waste() -> int:
    return int(psutil.Process().memory_info().rss) - (bytes_in_use() or 0)


note_copy = _Trimmer().note_copy
