"""Whether two sets of timings differ."""

import statistics
from collections.abc import Sequence

from pytest_amdgpu.results.document import Cell

FASTER, SLOWER, WITHIN_NOISE = "faster", "slower", "no difference beyond the noise"
"""These are saved in metrics, and so never change."""
_LEAST_DIFFERENCE = 1.05
_LEAST_BETWEEN_RUNS = 1.2


def compare_speeds(usual: Sequence[float], changed: Sequence[float]) -> tuple[float, str]:
    """The speed-up, and a verdict. It is beyond the noise only if the two sets of rounds do not overlap."""
    speedup = statistics.median(usual) / statistics.median(changed)
    if speedup > _LEAST_DIFFERENCE and max(changed) < min(usual):
        return speedup, FASTER
    if speedup < 1 / _LEAST_DIFFERENCE and min(changed) > max(usual):
        return speedup, SLOWER
    return speedup, WITHIN_NOISE


def slowdown_between(earlier: Sequence[float], now: Sequence[float]) -> float | None:
    """Two runs differ by more than two sets of rounds in one run do."""
    if not earlier or not now:
        return None
    speedup, verdict = compare_speeds(earlier, now)
    return 1 / speedup if verdict == SLOWER and 1 / speedup > _LEAST_BETWEEN_RUNS else None


def rounds_of(cell: Cell) -> list[float]:
    """Per sample, so that a changed batch size compares too."""
    rounds, size = cell.metrics.get("round_seconds"), cell.metrics.get("batch_size", 1)
    if cell.status != "pass" or not isinstance(rounds, list):
        return []
    sound = all(isinstance(number, int | float) and number > 0 for number in (*rounds, size))
    return [seconds / size for seconds in rounds] if sound else []
