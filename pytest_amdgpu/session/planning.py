"""Which cells a run is to measure."""

from fnmatch import fnmatchcase

from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.matrix.document import CellKey
from pytest_amdgpu.ops import suite as ops
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.workloads.table import ALL as WORKLOADS
from pytest_amdgpu.workloads.tasks.cells import recipes


def suite_cells(suite: str, settings: Settings) -> list[CellKey]:
    return list(ops.cells(settings) if suite == "ops" else recipes(suite, settings))


def plan_cells(suites: tuple[str, ...], settings: Settings) -> list[CellKey]:
    keys = [key for suite in suites for key in suite_cells(suite, settings)]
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
    """The names that a glob matches. A plain name that is no cell's, or is a workload's, stands for its variants."""
    for candidate in (pattern, f"{pattern}.*", pattern.removeprefix("torch.")):
        if names := [name for name in known if fnmatchcase(name, candidate)]:
            return names + [name for name in known if pattern in WORKLOADS and name.startswith(f"{pattern}.")]
    raise SetupError(f"--amd-ops: {unknown_name('op', pattern, known)} List them with --collect-only -q.")
