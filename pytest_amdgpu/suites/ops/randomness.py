"""Checks of random ops. Scripts carry these functions' source, so they need nothing but torch."""

from collections.abc import Callable

import torch

Draw = Callable[[], torch.Tensor]


def seeding_problem(on_cpu: Draw, on_device: Draw) -> str:
    """A seed must fix the result, and without a new seed the result must go on changing."""

    calls = 6 if on_cpu().numel() > 32 else 32  # a few coin tosses come out alike by chance

    def results(draw: Draw) -> list[str]:
        torch.manual_seed(1)
        return [repr(draw().reshape(-1)[:256].tolist()) for _ in range(calls)]

    first = results(on_device)
    if results(on_device) != first:
        return "differs between two runs with the same seed"
    if len(set(first)) == 1 and len(set(results(on_cpu))) >= 6:
        return "is the same in every call"
    return ""


def distribution_problem(on_cpu: Draw, on_device: Draw, slack: float) -> str:
    """Compares the share of values below several thresholds. Only whole calls are taken to be independent."""
    calls, limit = 16, 6.0
    problem = ""
    for seed in (2, 3):  # a difference has to show twice
        torch.manual_seed(seed)
        expected, actual = (
            torch.stack([draw().reshape(-1).double().nan_to_num(1e300, 1e299, -1e299) for _ in range(calls)])
            for draw in (on_cpu, on_device)
        )
        if expected.numel() == 0:
            return ""
        ranked = expected.reshape(-1).sort()[0]
        marks = ranked[(torch.tensor([0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1]) * (len(ranked) - 1)).long()]
        step = slack * (marks.abs() + ranked.abs().median()) + 1e-30
        # Thresholds sit beside the marks, not on them, since many values may equal a mark.
        thresholds, step = torch.cat([marks - 2 * step, marks + 2 * step]), step.repeat(2)
        least, most, found = (
            torch.searchsorted(values.sort()[0], at.repeat(calls, 1), right=True).double() / values.shape[1]
            for values, at in ((expected, thresholds - step), (expected, thresholds + step), (actual, thresholds))
        )
        spread = ((torch.maximum(least.var(0), most.var(0)) + found.var(0)) / calls).sqrt()
        excess = torch.maximum(least.mean(0) - found.mean(0), found.mean(0) - most.mean(0))
        excess -= limit * (spread + 1 / expected.numel()) + 0.002
        worst = int(excess.argmax())
        if excess[worst] <= 0:
            return ""
        problem = (
            f"has the wrong distribution: {found.mean(0)[worst]:.1%} of its values are at most "
            f"{thresholds[worst]:.6g}, against {most.mean(0)[worst]:.1%} on the CPU"
        )
    return problem
