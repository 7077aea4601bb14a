"""How the pages introduce each suite."""

from collections.abc import Iterable
from dataclasses import dataclass

from pytest_amdgpu.report.wording import count_verdicts, falls_back, verdict
from pytest_amdgpu.results.document import Matrix

# Title and explanation, in the order of the page.
_INTRODUCTIONS = {
    "ops": ("Ops", "Each op in each dtype, compared with the CPU."),
    "models": ("Model tests", "A project's own tests, and the checks that they make."),
    "fallback": ("CPU fallback", "Which models and optimizers hand work to the CPU, and what it costs."),
    "fp16": ("Half precision", "Whether training and inference in reduced precision stay close to the CPU."),
    "memory": ("Memory", "Whether memory keeps growing from step to step, and how much a workload needs."),
    "throughput": ("Throughput", "How many samples a second each workload gets through, and which settings help."),
    "export": ("Export and interop", "Whether export, compilation, checkpoints and other features of torch work."),
    "kernels": ("Kernels at real sizes", "Whether single ops are right, and not far too slow, at real models' shapes."),
    "compile": ("Compiled code", "Whether compiled blocks, Triton kernels and replayed graphs agree with the CPU."),
    "multi_gpu": (
        "Several cards",
        "Whether each card computes, and copies, collectives and DDP between them are right.",
    ),
}


@dataclass(frozen=True)
class SuiteSummary:
    name: str
    title: str
    explanation: str
    totals: dict[str, int]
    fallback_count: int


def introduce_suites(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The title and explanation of each: the known suites in their order, then the others alphabetically."""
    present = set(names)
    known = {name: introduction for name, introduction in _INTRODUCTIONS.items() if name in present}
    return known | {name: (name, "") for name in sorted(present - known.keys())}


def summarise_suites(matrix: Matrix) -> list[SuiteSummary]:
    summaries = []
    for name, (title, explanation) in introduce_suites(cell.suite for cell in matrix.cells).items():
        cells = [cell for cell in matrix.cells if cell.suite == name]
        totals = count_verdicts(verdict(cell, matrix.evidence) for cell in cells)
        summaries.append(SuiteSummary(name, title, explanation, totals, sum(map(falls_back, cells))))
    return summaries
