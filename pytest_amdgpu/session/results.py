"""Gathers what the tests report, and makes the matrix of it."""

import hashlib
import time
from collections.abc import Iterable
from datetime import datetime, timezone

from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.results.document import OVER_BUDGET, SKIPPED_AS_KNOWN, Cell, CellKey, Matrix
from pytest_amdgpu.results.merge import conditions_of, environment_differences
from pytest_amdgpu.results.secrets import masked_arguments
from pytest_amdgpu.session.node_ids import is_curated, key_of
from pytest_amdgpu.session.payload import Payload, Sighted
from pytest_amdgpu.session.rerun import updated
from pytest_amdgpu.session.selection import Plan
from pytest_amdgpu.session.settings import Settings

_CUT_OFF = "The run ended before this cell was measured."
_LEFT_OUT = "Left out, since --amd-budget ran out. --amd-resume measures it."


class Results:
    """Accumulates a run's cells as their tests end."""

    def __init__(self, settings: Settings, earlier: Matrix | None) -> None:
        self._settings, self._earlier = settings, earlier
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
        self.over_budget: set[CellKey] = set()
        self._curated: set[str] = set()

    def expect(self, node_ids: Iterable[str]) -> None:
        if not self._curated and not self.unfinished:  # each xdist worker collects the same tests
            self.unfinished = set(node_ids)
            self._curated = set(filter(is_curated, self.unfinished))

    @property
    def curated_cell_ids(self) -> set[str]:
        return {key_of(node_id).id for node_id in self._curated}

    def end_by_budget(self) -> None:
        self.over_budget = {key for key in map(key_of, self._curated) if key.id not in self.cells}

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
        unset = dict.fromkeys(("--amd-data", "--amd-variant", "--amd-layers", "--amd-workarounds"), "")
        return unset | conditions_of(self.device.environment if self.device else None, self._settings.run_info)

    @property
    def lost(self) -> list[str]:
        """The planned cells that did not run, though nobody asked to leave them out."""
        settings = self._settings
        is_gated = settings.baseline or settings.throughput_baseline  # a gate does not pass on a part
        excused = set() if is_gated else {key.id for key in self.over_budget}
        not_run = (cell for cell in self._all_cells().values() if cell.status == "not_run")
        return [cell.id for cell in not_run if SKIPPED_AS_KNOWN not in cell.metrics and cell.id not in excused]

    def _all_cells(self) -> dict[str, Cell]:
        missing = (key for key in map(key_of, (*self._curated, *self.plan.device_tests)) if key.id not in self.cells)
        left_out = {
            key.id: key.cell("not_run", detail=_LEFT_OUT, metrics={OVER_BUDGET: True}) for key in self.over_budget
        }
        return {key.id: key.cell("not_run", detail=_CUT_OFF) for key in missing} | left_out | self.cells

    def matrix(self) -> Matrix | None:
        cells, settings = self._all_cells(), self._settings
        if not cells or self.device is None:
            return None
        seconds = round(time.monotonic() - self._clock, 1)
        if self._earlier:
            return updated(self._earlier, cells, seconds)
        is_finished = not self.unfinished and not self.plan.is_cut_short
        return Matrix(
            complete=is_finished and all(cell.status != "not_run" for cell in cells.values()),
            evidence=self.device.evidence,
            environment=self.device.environment,
            run=replace(
                settings.run_info,
                started=self._started.isoformat(timespec="seconds"),
                seconds=seconds,
                plan=self.plan.digest,
                arguments=_digest(masked_arguments()),
            ),
            uncatalogued_ops=self.uncatalogued,
            witnessed=True,
            cells=[cells[cell_id] for cell_id in sorted(cells)],
        )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else ""
