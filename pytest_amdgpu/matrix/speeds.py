"""Whether two sets of timings differ."""

import statistics
from collections.abc import Sequence

FASTER, SLOWER, WITHIN_NOISE = "faster", "slower", "no difference beyond the noise"
"""These are saved in metrics, and so never change."""
_LEAST_DIFFERENCE = 1.05


def compare_speeds(usual: Sequence[float], changed: Sequence[float]) -> tuple[float, str]:
    """The speed-up, and a verdict. It is beyond the noise only if the two sets of rounds do not overlap."""
    speedup = statistics.median(usual) / statistics.median(changed)
    if speedup > _LEAST_DIFFERENCE and max(changed) < min(usual):
        return speedup, FASTER
    if speedup < 1 / _LEAST_DIFFERENCE and min(changed) > max(usual):
        return speedup, SLOWER
    return speedup, WITHIN_NOISE
