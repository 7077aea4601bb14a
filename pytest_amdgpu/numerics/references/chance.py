"""Whether random numbers could be what they claim. Each test wrongly says no less than twice in a billion calls."""

import math

import torch
from torch import Tensor

_SURPRISE = math.log(1e9)


def is_implausible_rate(hits: int, trials: int, probability: float, slack: float = 1 / 256) -> bool:
    """Whether so many hits are too many or too few for the probability, by Chernoff's bound.

    The slack allows for kernels that compare random bytes, as flash attention does.
    """
    if not trials:
        return False
    rate = hits / trials
    if probability in (0, 1):
        return rate != probability
    nearest = min(max(rate, probability - slack), probability + slack)
    pairs = (rate, nearest), (1 - rate, 1 - nearest)
    return trials * sum(found * math.log(found / wanted) for found, wanted in pairs if found) > _SURPRISE


def is_implausibly_uneven(lowest: Tensor, highest: Tensor) -> bool:
    """Whether values, each known to lie between two bounds, are too uneven to be uniform between 0 and 1.

    The distribution is held to the Dvoretzky-Kiefer-Wolfowitz bound, and the mean to the sub-Gaussian one.
    """
    count = lowest.numel()
    ranks = torch.arange(count, dtype=torch.float64) / count
    too_high = (lowest.flatten().sort().values - ranks).max()
    too_low = (ranks + 1 / count - highest.flatten().sort().values).max()
    off_centre = max(float(lowest.mean()) - 0.5, 0.5 - float(highest.mean()))
    spread = math.sqrt(_SURPRISE / count)
    return max(float(too_high), float(too_low)) > spread / math.sqrt(2) or off_centre > spread / math.sqrt(6)


def is_implausible_variance(standardised: Tensor, slack: float) -> bool:
    """Whether values spread too much or too little to be standard normal, by Chernoff's bound."""
    ratio = float(standardised.square().mean())
    ratio = min(max(1.0, ratio - slack), ratio + slack)
    return standardised.numel() * (ratio - 1 - math.log(ratio)) / 2 > _SURPRISE
