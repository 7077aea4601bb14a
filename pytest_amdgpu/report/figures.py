"""The few numbers by which a suite's cells are compared. Metrics are free-form, so any may be missing or odd."""

import sys
from collections.abc import Iterable
from typing import Any

from pytest_amdgpu.results.document import Cell

_SHAPE_MODES = ("fixed shapes", "changing shapes")


def figures_of(cell: Cell) -> dict[str, float]:
    present = (name for name in cell.traits.main_metrics if _is_number(cell.metrics.get(name)))
    main = {name: cell.metrics[name]} if (name := next(present, "")) else {}
    return main | _memory_figures(cell) if cell.traits.measures_memory else main


def _memory_figures(cell: Cell) -> dict[str, float]:
    """Live tensors can be counted even where the backend has no counter, and so no peak."""

    def growth(*gauges: str) -> float | None:
        return _largest(_at(cell.metrics, mode, "growth_per_step", gauge) for mode in _SHAPE_MODES for gauge in gauges)

    samples = _at(cell.metrics, _SHAPE_MODES[0], "bytes", "live tensors")
    found = {
        "tensor_bytes": _largest(samples) if isinstance(samples, list) else None,
        "growth_bytes": growth("device", "live tensors"),
        # The host's memory drifts in healthy runs too.
        "host_growth_bytes": growth("host heap", "host") if cell.status == "leak" else None,
    }
    return {name: value for name, value in found.items() if value is not None}


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _largest(values: Iterable[Any]) -> float | None:
    numbers: list[float] = [value for value in values if _is_number(value)]
    return max(numbers, default=None)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max
