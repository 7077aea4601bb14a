"""How matrix.html introduces each suite."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_amdgpu.matrix.document import Cell, Status
from pytest_amdgpu.matrix.summary import count_statuses

# Title and explanation, in the order of the page.
_INTRODUCTIONS = {
    "ops": ("Ops", "Each op in each dtype, compared with the CPU."),
    "fallback": ("CPU fallback", "Which models and optimizers hand work to the CPU, and what it costs."),
    "fp16": ("Half precision", "Whether training and inference in reduced precision stay close to the CPU."),
    "memory": ("Memory", "Whether memory keeps growing from step to step, and how much a workload needs."),
    "throughput": ("Throughput", "How many samples a second each workload gets through, and which settings help."),
    "export": ("Export and interop", "Whether export, compilation, checkpoints and other features of torch work."),
}


@dataclass(frozen=True)
class SuiteSummary:
    name: str
    title: str
    explanation: str
    totals: dict[Status, int]
    fallback_count: int


def summarise_suites(cells: Sequence[Cell]) -> list[SuiteSummary]:
    """The suites that have cells: the known ones in their order, then the others alphabetically."""
    present = {cell.suite for cell in cells}
    names = [name for name in _INTRODUCTIONS if name in present] + sorted(present - _INTRODUCTIONS.keys())
    return [_summarise(name, [cell for cell in cells if cell.suite == name]) for name in names]


def _summarise(name: str, cells: Sequence[Cell]) -> SuiteSummary:
    title, explanation = _INTRODUCTIONS.get(name, (name, ""))
    fallback_count = sum(cell.placement == "fallback" for cell in cells)
    return SuiteSummary(name, title, explanation, count_statuses(cells), fallback_count)
