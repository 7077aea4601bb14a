"""Reads and updates a run's baseline."""

import os
from collections.abc import Iterable
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.results.baseline import Baseline, Origin, read_baseline, updated, write_baseline
from pytest_amdgpu.results.coverage import ADDED_KINDS, Coverage, first_coverage
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.suites import SUITES, suite_of
from pytest_amdgpu.session.node_ids import UNASKED
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.suites.ops.depth import FAMILIES
from pytest_amdgpu.suites.protocol import Choices, recipes_of


def added_coverage() -> Coverage:
    """What this release measures beyond the first."""
    keys = [key for suite in SUITES for key in recipes_of(suite, Choices(max_batch=True, names_cells=True))]
    names, dtypes = frozenset(f"{key.suite}/{key.name}" for key in keys), frozenset(key.dtype for key in keys)
    return Coverage(names, dtypes, frozenset({*FAMILIES, *ADDED_KINDS, UNASKED})) - first_coverage()


class BaselineFile:
    """The file of `--amd-baseline`, as this run's tests see it.

    With no ini file, pytest's ids depend on the folder that it is run from. The entries' ids are made to follow.
    """

    def __init__(self, settings: Settings, config: pytest.Config) -> None:
        self._path, self._may_be_missing, self._root = settings.baseline, settings.update_baseline, config.rootpath
        given = [config.invocation_params.dir / argument.partition("::")[0] for argument in config.args]
        near = [self._root, *([self._path.parent] if self._path else []), *given]
        self._folders = [Path(os.path.abspath(folder)) for path in near for folder in (path, *path.parents)]

    def load(self) -> Baseline:
        saved = self._read()
        return _rebased(saved, self._root_of(saved), self._root)

    def update(self, matrix: Matrix) -> None:
        assert self._path
        saved = self._read()  # again, since another shard, or a person, may have written to it meanwhile
        its_root = self._root_of(saved)
        here = updated(_rebased(saved, its_root, self._root), Origin.of(matrix), matrix.cells, added_coverage())
        write_baseline(_rebased(here, self._root, its_root), self._path)

    def _read(self) -> Baseline:
        if self._path is None or (self._may_be_missing and not self._path.exists()):
            return Baseline()
        if not self._path.exists():
            raise SetupError(
                f"--amd-baseline: there is no {self._path}. Check the path, or make it with --amd-update-baseline."
            )
        return read_baseline(self._path)

    def _root_of(self, baseline: Baseline) -> Path:
        """The folder from which most of its tests' files are found."""
        files = set(_test_files(baseline.cells).values())
        return max(self._folders, key=lambda folder: sum(os.path.isfile(folder / file) for file in files))


def _test_files(cell_ids: Iterable[str]) -> dict[str, str]:
    own = (cell_id for cell_id in cell_ids if suite_of(cell_id).is_users)
    files = {cell_id: cell_id.partition("/")[2].partition("::")[0] for cell_id in own}
    return {cell_id: file for cell_id, file in files.items() if file}


def _rebased(baseline: Baseline, old_root: Path, new_root: Path) -> Baseline:
    if old_root == new_root:
        return baseline
    ids = {
        cell_id: cell_id.replace(f"/{file}", f"/{Path(os.path.relpath(old_root / file, new_root)).as_posix()}", 1)
        for cell_id, file in _test_files(baseline.cells).items()
    }
    return replace(baseline, cells={ids.get(cell_id, cell_id): entry for cell_id, entry in baseline.cells.items()})
