"""Every op that can be tested with this torch."""

from functools import cache

from pytest_amdgpu.ops import model_samples, opinfo
from pytest_amdgpu.ops.entry import Entry


@cache
def entries() -> dict[str, Entry]:
    return {entry.name: entry for entry in (*model_samples.entries(), *opinfo.entries())}
