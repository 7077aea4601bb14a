"""--amd-rerun: which cells of the last report to measure again, and how they go back into it."""

import dataclasses
from collections.abc import Mapping

import msgspec
import pytest
from msgspec.structs import replace

from pytest_amdgpu.backends.registry import backend_name
from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.report.text import command_line
from pytest_amdgpu.results.document import FAILING, Cell, CellKey, Matrix
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.privacy import matrix_without_secrets
from pytest_amdgpu.results.storage import MATRIX_JSON, read_matrix
from pytest_amdgpu.results.suites import ALL_SUITES, SUITES, suite_of
from pytest_amdgpu.session import option_values
from pytest_amdgpu.session.node_ids import is_curated, key_of
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.suites.ops.depth import DEPTHS, FAMILIES

FAILED, LAST_FAILED = "failed", "last-failed"
"""The second is pytest's --lf: where nothing has failed, everything runs."""


class Rerun(msgspec.Struct, frozen=True):
    """The cells, and the settings of the earlier run that the command leaves open."""

    cells: frozenset[str]
    backend: str | None
    device: int | None
    any_vendor: bool
    depth: str
    families: tuple[str, ...]

    @property
    def has_own_tests(self) -> bool:
        return any(suite_of(cell_id).is_users for cell_id in self.cells)

    def applied_to(self, settings: Settings) -> Settings:
        inherited = {name: value for name, value in msgspec.structs.asdict(self).items() if name != "cells"}
        wanted = {cell_id.partition("/")[0] for cell_id in self.cells}
        suites = tuple(suite for suite in settings.suites or SUITES if suite in wanted)
        return dataclasses.replace(settings, **inherited, suites=suites, shard=None, max_batch=True)


def plan_rerun(settings: Settings, config: pytest.Config) -> tuple[Rerun | None, Matrix | None]:
    """Returns the cells that `--amd-rerun` names, and the report to update, if there is one."""
    earlier = matrix_without_secrets(read_matrix(settings.report)) if (settings.report / MATRIX_JSON).exists() else None
    try:
        cells = _chosen_cells(settings, earlier)
    except SetupError as error:
        raise SetupError(f"--amd-rerun: {error}") from None
    if not cells:
        return None, None
    rerun = Rerun(cells, settings.backend, settings.device, settings.any_vendor, settings.depth, settings.families)
    if rerun.has_own_tests and config.getoption("noconftest"):
        raise SetupError(
            "--amd-rerun: some of these are your own tests, which need your conftest and ini files. "
            f"Use `{command_line('pytest', f'--amd-rerun={settings.rerun}')}`."
        )
    return (_like(earlier, rerun, config) if earlier else rerun), earlier


def _chosen_cells(settings: Settings, earlier: Matrix | None) -> frozenset[str]:
    cells = {cell.id: cell for cell in earlier.cells} if earlier else {}
    failed = frozenset(cell.id for cell in cells.values() if cell.status in FAILING)
    if settings.rerun == LAST_FAILED:
        return failed
    groups = {finding.id: frozenset(finding.cells) for finding in findings(earlier)} if earlier else {}
    chosen: set[str] = set()
    # The id of a user's test may have commas of its own.
    is_one = settings.rerun in cells or (suite_of(settings.rerun).is_users and "/any/test," not in settings.rerun)
    for given in [settings.rerun] if is_one else filter(None, map(str.strip, settings.rerun.split(","))):
        cell_id = key_of(given).id if is_curated(given) else given
        if cell_id in cells or (earlier is None and _is_cell_id(cell_id)):
            chosen.add(cell_id)
        elif earlier is None:
            raise SetupError(
                f"there is no report in {settings.report} to find {given!r} in. Name it with --amd-report."
            )
        elif given == FAILED:
            chosen |= failed
        elif given in groups:
            chosen |= groups[given]
        else:
            unknown = unknown_name("test or finding", given, [*groups, *cells])
            raise SetupError(f"{unknown} `{command_line('pytest-amdgpu', 'findings', settings.report)}` lists them.")
    if not chosen:
        raise SetupError(f"no test failed in {settings.report}, so there is nothing to measure again.")
    return frozenset(chosen)


def _is_cell_id(text: str) -> bool:
    try:
        return CellKey.parse(text).suite in ALL_SUITES
    except (ValueError, msgspec.ValidationError):
        return False


def _like(earlier: Matrix, rerun: Rerun, config: pytest.Config) -> Rerun:
    """What the command does give is left as it is, and refused later if it differs."""
    environment, run = earlier.environment, earlier.run
    if option_values.value(config, "backend") is None:
        if ":" in environment.backend:  # a file must not make us import a module
            raise SetupError(f"--amd-rerun: add --amd-backend={environment.backend}, which the report was made with.")
        rerun = replace(rerun, backend=backend_name(environment.backend))
    index = environment.device.rpartition(":")[2]
    if rerun.device is None and index.isdecimal() and ":" not in environment.backend:
        rerun = replace(rerun, device=int(index))
    if config.getoption("amd_depth") is None and run.depth in DEPTHS:
        rerun = replace(rerun, depth=run.depth)
    if config.getoption("amd_cases") is None and run.families and set(run.families) <= set(FAMILIES):
        rerun = replace(rerun, families=tuple(run.families))
    return replace(rerun, any_vendor=rerun.any_vendor or earlier.evidence != "amd-hardware")


def updated(earlier: Matrix, again: Mapping[str, Cell], seconds: float) -> Matrix:
    """A cell that did not run this time keeps the result that it had."""
    cells = [again[old.id] if old.id in again and again[old.id].status != "not_run" else old for old in earlier.cells]
    had_gaps, has_gaps = (any(cell.status == "not_run" for cell in some) for some in (earlier.cells, cells))
    run = replace(earlier.run, seconds=round(earlier.run.seconds + seconds, 1))
    complete = earlier.complete or (had_gaps and not has_gaps and not earlier.run.shard)
    return replace(earlier, complete=complete, run=run, witnessed=True, cells=cells)


def repeat_command(what: str, settings: Settings, config: pytest.Config) -> str:
    """Spells the command that measures something again with this run's options.

    `what` is a value of --amd-rerun. For a cell, the command works on a machine that has no report, too.
    """
    is_own = suite_of(what).is_users or not (settings.suites or "/" in what)
    words = ["pytest"] if is_own else ["pytest-amdgpu", "run"]
    paths = ("data", "calls", "profile", "report", "workarounds")
    for name in ("backend", "target", "device", "depth", "cases", "timeout", "layers", "seed", *paths):
        if (value := option_values.value(config, name)) is not None:
            is_path = name in paths and config.getoption(f"amd_{name}") is None
            words.append(f"{option_values.flag(name)}={getattr(settings, name) if is_path else value}")
    words += [f"--amd-variant={name}={value}" for name, value in settings.variants]
    words += [f"--amd-model={name}" for name in option_values.values(config, "model")]
    for name in ("any_vendor", "trust_remote_code", "strict", "no_cpu_fallback", "as_cuda", "isolate"):
        if option_values.switch(config, name):
            words.append(option_values.flag(name))
    return command_line(*words, f"--amd-rerun={what}")
