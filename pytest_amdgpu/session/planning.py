"""Which cells a run is to measure."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.suites.protocol import Recipe, recipes_of
from pytest_amdgpu.suites.workloads.table import WORKLOADS


def plan_cells(suites: Iterable[str], settings: Settings, only: Collection[str] | None = None) -> dict[CellKey, Recipe]:
    recipes = {key: recipe for suite in suites for key, recipe in recipes_of(suite, settings.choices).items()}
    keys = list(recipes)
    if settings.names:
        known = list(dict.fromkeys(key.name for key in keys))
        wanted = {name for pattern in settings.names for name in _matching(pattern, known)}
        keys = [key for key in keys if key.name in wanted]
    chosen = {key: recipes[key] for key in keys if key.dtype in settings.dtypes}
    if not chosen:
        raise SetupError(
            f"--amd-dtypes: the chosen cells do not exist in {', '.join(settings.dtypes)}. "
            f"They do in {', '.join(dict.fromkeys(key.dtype for key in keys))}."
        )
    if only is None:
        return chosen
    if not (again := {key: recipe for key, recipe in chosen.items() if key.id in only}):
        raise SetupError(
            "--amd-rerun: no such cell is among those that the suites, ops and dtypes choose. Check its id."
        )
    return again


def _matching(pattern: str, known: list[str]) -> list[str]:
    """The names that a glob matches. A plain name that is no cell's, or is a workload's, stands for its variants."""
    for candidate in (pattern, f"{pattern}.*", pattern.removeprefix("torch.")):
        if names := [name for name in known if fnmatchcase(name, candidate)]:
            return names + [name for name in known if pattern in WORKLOADS and name.startswith(f"{pattern}.")]
    raise SetupError(f"--amd-ops: {unknown_name('op', pattern, known)} List them with --collect-only -q.")
