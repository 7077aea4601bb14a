"""Every op that can be tested with this torch."""

import importlib
import pkgutil
from functools import cache

from pytest_amdgpu.suites.ops import extra, opinfo
from pytest_amdgpu.suites.ops.entry import Entry


@cache
def entries() -> dict[str, Entry]:
    """Collects OpInfo's ops and our own, by name."""
    ours = [importlib.import_module(f"{extra.__name__}.{found.name}") for found in pkgutil.iter_modules(extra.__path__)]
    return {entry.name: entry for module in (*ours, opinfo) for entry in module.entries()}
