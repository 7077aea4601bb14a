"""What a suite's file is given, and what it gives."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.steps import Task
from pytest_amdgpu.results.document import Cell, CellKey, Phase
from pytest_amdgpu.results.outcomes import to_cell
from pytest_amdgpu.suites.ops.depth import FAMILIES
from pytest_amdgpu.suites.workloads.named.names import NamedModel
from pytest_amdgpu.suites.workloads.recipes import WorkloadChoice
from pytest_amdgpu.suites.workloads.table import WORKLOADS


@dataclass(frozen=True)
class Choices:
    """What a run asks of the suites."""

    depth: str = "standard"
    families: tuple[str, ...] = FAMILIES
    data: Path | None = None
    max_batch: bool = False
    variants: tuple[tuple[str, str], ...] = ()
    models: tuple[NamedModel, ...] = ()
    """They take the place of the curated workloads, and of all cells that are about none."""
    calls: Path | None = None
    """A recording, which the calls suite replays in place of its corpus."""
    seed: int = 0
    names_cells: bool = False
    """Whether the run asks for cells by name, so that a suite which samples its cells must offer them all."""
    report: Path = Path("amd-report")

    @property
    def small(self) -> bool:
        return self.depth == "quick"

    @property
    def workloads(self) -> dict[str, bool]:
        """Each with whether it is trained."""
        return {model.label: True for model in self.models} or {name: row.is_trained for name, row in WORKLOADS.items()}

    def workload(self, name: str) -> WorkloadChoice:
        named = next((model for model in self.models if model.label == name), None)
        return WorkloadChoice(name, self.small, str(self.data) if self.data else None, named)


@dataclass(frozen=True)
class Recipe:
    """A cell, and the task that measures it."""

    name: str
    dtype: str
    phase: Phase
    task: Task = field(default_factory=Task)
    """A suite that needs several tasks for a cell makes them in its test."""
    spoils_worker: bool = False
    """It leaves memory pools or hooks behind, so the next cell gets a fresh worker."""

    def measure(self, key: CellKey, device: Device) -> Cell:
        if fatal := device.fatal_dtype(key.dtype):
            return to_cell(key, [fatal])
        result = device.supervisor.run(self.task)
        if self.spoils_worker:
            device.supervisor.worker.discard()
        return to_cell(key, result.outcomes, flaky=result.flaky)


@dataclass(frozen=True, repr=False)
class PlannedCell:
    """The parameter `cell` of a suite's test."""

    key: CellKey
    recipe: Recipe
    choices: Choices
    device: Callable[[], Device]
    """Skips the test if there is none."""
    report: Callable[[Cell], None]
    """Records the result, and ends the test as it demands."""
    is_timed_alone: bool = False
    """Though this is one of xdist's workers, it gets timed cells only once the others have ended."""
    needs_pytest_benchmark: bool = False
    """It can't be timed where pytest-benchmark has turned itself off."""
    seconds_left: Callable[[], float] = lambda: math.inf
    """Of --amd-budget."""

    def measure(self) -> Cell:
        return self.recipe.measure(self.key, self.device())


def suite_module(suite: str) -> ModuleType:
    """Imports the pytest file of a curated suite."""
    return importlib.import_module(f"{__package__}.test_{suite}")


def recipes_of(suite: str, choices: Choices) -> dict[CellKey, Recipe]:
    """Returns how to measure each of a suite's cells under the run's choices."""
    found: list[Recipe] = list(suite_module(suite).recipes(choices))
    return {CellKey(suite, recipe.name, recipe.dtype, recipe.phase): recipe for recipe in found}
