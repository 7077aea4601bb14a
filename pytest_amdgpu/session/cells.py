"""Cells as pytest sees them: parameters, and the way in which a result ends a test."""

import os
from functools import partial

import msgspec
import pytest

from pytest_amdgpu.base.advice import hint
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.results.document import FAILING, Cell
from pytest_amdgpu.results.origins import device_failures, explanations, only_pytorch_fails
from pytest_amdgpu.results.privacy import cell_without_secrets
from pytest_amdgpu.results.summary import kind_label, script_path
from pytest_amdgpu.results.support import lacks
from pytest_amdgpu.session.payload import Payload, attach
from pytest_amdgpu.session.rerun import repeat_command
from pytest_amdgpu.session.run import Run, as_usage_error
from pytest_amdgpu.suites.protocol import PlannedCell

_BENCHMARK_OPTIONS = ("disable", "compare", "compare_fail", "json", "save", "autosave")
"""pytest-benchmark's options that would silently do nothing if we timed without it."""


def needs_pytest_benchmark(config: pytest.Config) -> bool:
    """Whether the user gave an option that asks for pytest-benchmark's own results."""
    return any(config.getoption(f"benchmark_{option}", None) for option in _BENCHMARK_OPTIONS)


def parametrize(metafunc: pytest.Metafunc, run: Run) -> None:
    """Gives a suite's test its cells."""

    def report(cell: Cell) -> None:
        conclude(run, run.test.item, cell)

    suite = metafunc.module.__name__.rpartition(".test_")[2]
    with as_usage_error():
        recipes = {key: recipe for key, recipe in run.planned.items() if key.suite == suite}
    choices, device = run.settings.choices, partial(run.device_or_skip, None)
    timing = run.inputs.times_alone, needs_pytest_benchmark(run.config), run.seconds_left
    cells = [PlannedCell(key, recipe, choices, device, report, *timing) for key, recipe in recipes.items()]
    metafunc.parametrize("cell", cells, ids=[key.id for key in recipes])


def with_hint(cell: Cell) -> Cell:
    """Adds the known cause and fix to a cell whose error text is recognised."""
    is_unexplained = cell.status in ("unsupported", "error", "crash") and not only_pytorch_fails(cell)
    known = hint(cell.detail, " ".join([*cell.aten_ops, *os.environ])) if is_unexplained else ""
    return msgspec.structs.replace(cell, hint=known) if known else cell


def regression_of(cell: Cell, run: Run) -> str:
    """Says how a cell is worse than the baseline or the earlier run's speed, or returns ""."""
    gate = run.inputs.gate
    slowdown = gate.slowdown(cell)
    if slowdown and gate.why_speed_is_not_gated(run.device().detection.environment(), run.settings.depth):
        slowdown = ""
    return gate.regression(cell) or slowdown


def tolerance_note(cell: Cell, run: Run) -> str:
    """Words why a cell's failure does not fail the run."""
    gate = run.inputs.gate
    reason = gate.entries[cell.id].reason if cell.id in gate.entries else ""
    why = f"newer than {gate.name}" if gate.novelty(cell) else f"tolerated by {gate.name}"
    return for_terminal(f"{cell.status}, {why}: {reason or _first_line(cell)}")


def _first_line(cell: Cell) -> str:
    return for_terminal(cell.detail.partition("\n")[0])


def whose_fault(cell: Cell) -> list[str]:
    """Nothing for a cell that meets no known fault of PyTorch's."""
    known = explanations(cell)
    if not known or only_pytorch_fails(cell):
        return known
    own = (f"{p.status} in {kind_label(p.family, p.kind) or 'the test'} ({p.cause})" for p in device_failures(cell))
    return [f"The device's own faults: {'; '.join(own)}.", *(f"Also, in other cases: {text}" for text in known)]


def to_repeat(cell: Cell, run: Run) -> str:
    """Words the command that measures one cell again."""
    return f"To repeat it: {repeat_command(cell.id, run.settings, run.config)}"


def _stops_a_named_model(cell: Cell, run: Run) -> bool:
    """A refusal is only a gap in the suites, but the user who names a model asks whether that one runs.

    It does if it runs in float32, unless the user chose other dtypes.
    """
    is_needed = cell.dtype == "float32" or "float32" not in run.settings.dtypes
    return cell.is_of_a_named_model and cell.status == "unsupported" and is_needed


def conclude(run: Run, item: pytest.Item, cell: Cell) -> None:
    """Records a cell, and ends the test as its status and the baseline demand."""
    cell = with_hint(cell_without_secrets(cell))
    regression = regression_of(cell, run)
    attach(item, Payload(cell, ran=cell.status not in ("not_applicable", "not_run"), regression=regression))
    if not regression and run.inputs.gate.excuses(cell):
        pytest.xfail(f"{cell.status}. {' '.join(explanations(cell))}")
    fails = cell.status in FAILING or _stops_a_named_model(cell, run)
    if not regression and fails and run.inputs.gate.tolerates(cell):
        pytest.xfail(tolerance_note(cell, run))
    if regression or fails:
        lines = [
            f"Regression: {regression}." if regression else "",
            f"{cell.status}: {cell.detail}" if cell.status != "pass" or lacks(cell) else "",
            cell.hint,
            *whose_fault(cell),
            f"To reproduce: python {run.settings.report / script_path(cell)}" if cell.script else "",
            to_repeat(cell, run),
        ]
        pytest.fail(for_terminal("\n".join(filter(None, lines))), pytrace=False)
    if cell.status == "not_applicable":
        pytest.skip(_first_line(cell))
    if cell.status == "unsupported":
        pytest.xfail(_first_line(cell))
