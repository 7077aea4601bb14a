"""Gathers what the tests report, and makes the matrix of it."""

import time
from collections.abc import Iterable
from datetime import datetime, timezone

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.version import VERSION
from pytest_amdgpu.matrix.document import Cell, Matrix, RunInfo
from pytest_amdgpu.matrix.gate import SKIPPED_AS_KNOWN
from pytest_amdgpu.matrix.merge import environment_differences, environment_facts
from pytest_amdgpu.session.node_ids import is_curated, key_of
from pytest_amdgpu.session.payload import Payload, Sighted
from pytest_amdgpu.session.selection import Plan
from pytest_amdgpu.session.settings import Settings


class Results:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started = datetime.now(timezone.utc)
        self._clock = time.monotonic()
        self.device: Sighted | None = None
        self.plan = Plan()
        self.unfinished: set[str] = set()
        """The ids of the tests that have yet to end."""
        self.cells: dict[str, Cell] = {}
        self.regressions: dict[str, str] = {}
        self.uncatalogued: list[str] = []
        self.ran_on_device = False
        self._curated: set[str] = set()

    def expect(self, node_ids: Iterable[str]) -> None:
        if not self._curated and not self.unfinished:  # each xdist worker collects the same tests
            self.unfinished = set(node_ids)
            self._curated = set(filter(is_curated, self.unfinished))

    @property
    def curated_cell_ids(self) -> set[str]:
        return {key_of(node_id).id for node_id in self._curated}

    def add(self, payload: Payload) -> None:
        self.ran_on_device |= payload.ran
        if payload.cell:
            self.cells[payload.cell.id] = payload.cell
            self.regressions.pop(payload.cell.id, None)  # a rerun replaces the first try
            self.regressions.update({payload.cell.id: payload.regression} if payload.regression else {})

    def meet(self, device: Sighted | str, worker: str) -> None:
        """Raises SetupError unless a worker on another host has the same kind of device as the rest."""
        if isinstance(device, str):
            raise SetupError(f"--amd-backend={self._settings.backend}, on worker {worker}: {device}")
        self.device = self.device or device
        differences = environment_differences(self.device.environment, device.environment)
        if differences or device.evidence != self.device.evidence:
            raise SetupError(
                f"worker {worker} has another environment than the rest: {', '.join(differences) or 'evidence'}. "
                "One matrix holds one environment, so give it a run of its own."
            )

    def conditions(self) -> dict[str, str]:
        """All that a cell's result depends on."""
        settings = self._settings
        facts = environment_facts(self.device.environment) if self.device else {}
        facts |= {"pytest-amdgpu": VERSION, "--amd-depth": settings.depth, "--amd-cases": settings.families}
        facts |= {"--amd-data": settings.data and settings.data.name, "--amd-variant": settings.variants}
        return {
            name: ",".join(map(str, fact)) if isinstance(fact, tuple) else str(fact) for name, fact in facts.items()
        }

    @property
    def lost(self) -> list[str]:
        """The planned cells that did not run, though nobody asked to leave them out."""
        cells = self._all_cells().values()
        return [cell.id for cell in cells if cell.status == "not_run" and SKIPPED_AS_KNOWN not in cell.metrics]

    def _all_cells(self) -> dict[str, Cell]:
        missing = (key for key in map(key_of, (*self._curated, *self.plan.device_tests)) if key.id not in self.cells)
        detail = "The run ended before this cell was measured."
        return {key.id: key.cell("not_run", detail=detail) for key in missing} | self.cells

    def matrix(self) -> Matrix | None:
        cells, settings = self._all_cells(), self._settings
        if not cells or self.device is None:
            return None
        is_finished = not self.unfinished and not self.plan.is_cut_short
        return Matrix(
            complete=is_finished and all(cell.status != "not_run" for cell in cells.values()),
            evidence=self.device.evidence,
            environment=self.device.environment,
            run=RunInfo(
                tool_version=VERSION,
                started=self._started.isoformat(timespec="seconds"),
                seconds=round(time.monotonic() - self._clock, 1),
                depth=settings.depth,
                families=list(settings.families),
                shard="{}/{}".format(*settings.shard) if settings.shard else "",
                plan=self.plan.digest,
            ),
            uncatalogued_ops=self.uncatalogued,
            witnessed=True,
            cells=[cells[cell_id] for cell_id in sorted(cells)],
        )
