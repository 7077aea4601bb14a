"""Which cells a run is to measure."""

import importlib
from fnmatch import fnmatchcase

from pytest_amdgpu.errors import SetupError, unknown_name
from pytest_amdgpu.matrix.document import CellKey
from pytest_amdgpu.session.settings import Settings

_MODULES = {"ops": "pytest_amdgpu.ops.suite"}


def plan_cells(suites: tuple[str, ...], settings: Settings) -> list[CellKey]:
    keys: list[CellKey] = [key for suite in suites for key in importlib.import_module(_MODULES[suite]).cells(settings)]
    if settings.names:
        known = list(dict.fromkeys(key.name for key in keys))
        wanted = {name for pattern in settings.names for name in _matching(pattern, known)}
        keys = [key for key in keys if key.name in wanted]
    chosen = [key for key in keys if key.dtype in settings.dtypes]
    if not chosen:
        raise SetupError(
            f"--amd-dtypes: the chosen cells do not exist in {', '.join(settings.dtypes)}. "
            f"They do in {', '.join(dict.fromkeys(key.dtype for key in keys))}."
        )
    return chosen


def _matching(pattern: str, known: list[str]) -> list[str]:
    """The names that a glob matches. A plain name that is no cell's stands for its variants."""
    for candidate in (pattern, f"{pattern}.*", pattern.removeprefix("torch.")):
        if names := [name for name in known if fnmatchcase(name, candidate)]:
            return names
    raise SetupError(f"--amd-ops: {unknown_name('op', pattern, known)} List them with --collect-only -q.")
