"""Sorts recorded calls into cells, one for each op, dtype and phase, and chooses those that a depth replays."""

import math
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.numerics.call import Call, Constant
from pytest_amdgpu.numerics.recording import RecordedCall, read_recording
from pytest_amdgpu.results.document import Phase
from pytest_amdgpu.suites.calls.corpus import MODEL_DTYPE, MODEL_DTYPES, corpus
from pytest_amdgpu.suites.calls.cost import Cost, cost_of

_DTYPES = ("complex.*", "float64", "float8.*", "b?float16", "float32", r"u?int(8|16|32)", "int64", "bool")
"""A call with several belongs to the first, which is the one that devices most often lack."""


class Key(NamedTuple):
    """A cell of this suite."""

    name: str
    dtype: str
    phase: Phase


class _Depth(NamedTuple):
    least: int
    share: float
    """A cell replays `least` calls and this share of the others, the most used first."""
    largest: Cost


_DEPTHS = {
    "quick": _Depth(1, 0.01, Cost(1_000_000, 500_000_000)),
    "standard": _Depth(3, 0.08, Cost(5_000_000, 3_000_000_000)),
    "full": _Depth(0, 1, Cost(100_000_000, 100_000_000_000)),
}
"""The CPU computes a reference for each, which is what limits the sizes. The kernels suite has larger layers."""


@cache
def cells_of(recording: Path | None) -> dict[Key, list[RecordedCall]]:
    """All calls of a recording, or else of the corpus, by cell. Raises SetupError for a bad file."""
    cells: dict[Key, list[RecordedCall]] = defaultdict(list)
    # The file's name keeps its cells apart from the corpus's in a baseline.
    prefix = re.sub(r"[^\w.-]", "_", recording.stem) + ":" if recording else ""
    for entry in read_recording(recording).calls if recording else corpus():
        name, dtype, phase = _key_of(entry.call)
        for each in MODEL_DTYPES if dtype == MODEL_DTYPE and not recording else [dtype]:
            cells[Key(prefix + name, each, phase)].append(entry)
    if not cells:
        raise SetupError(f"{recording} has no calls. Make it again with `pytest-amdgpu record`.")
    return dict(cells)


def chosen(calls: list[RecordedCall], depth: str) -> list[RecordedCall]:
    """Those of a corpus cell's calls that are replayed at this depth."""
    least, share, largest = _DEPTHS[depth]
    count, found = least + math.floor(share * len(calls)), []
    for entry in calls:
        cost = cost_of(entry.call)
        if cost.elements <= largest.elements and cost.flops <= largest.flops:
            found.append(entry)
        if len(found) == count:
            break
    return found


def _key_of(call: Call) -> Key:
    namespace, op, _ = call.path
    forward = re.sub(r"_(dense_)?backward(_data)?$", "", op)
    dtypes = {spec.dtype for spec in call.specs}
    dtypes |= {value.name for name, value in call.kwargs if name == "dtype" and isinstance(value, Constant)}
    return Key(
        forward if namespace == "aten" else f"{namespace}.{forward}",
        _leading_dtype(frozenset(dtypes)),
        "backward" if call.backward or forward != op else "forward",
    )


@cache
def _leading_dtype(dtypes: frozenset[str]) -> str:
    return next((x for pattern in _DTYPES for x in sorted(dtypes) if re.fullmatch(pattern, x)), "float32")
