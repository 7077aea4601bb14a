"""What `benchmark` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Throughput:
    """The speed of a step, as `benchmark` measured it."""

    items_per_second: float
    step_seconds: float
    """The median of the rounds."""
    round_seconds: list[float]
    """The time of one step, in each round."""
