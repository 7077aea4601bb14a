"""Judges random ops by their properties. Each check raises Violation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.numerics import policies
from pytest_amdgpu.numerics.compare import compare
from pytest_amdgpu.numerics.host_call import HostCall, Unchecked, Violation
from pytest_amdgpu.numerics.references import chance

# Beyond this, torch's own remainder makes small integers likelier.
_EVEN_INTEGERS = 1 << 24


def check_random(call: HostCall, returned: list[Any]) -> None:
    """Tests a random op's results against its distribution. Raises Unchecked if there is no such test."""
    check = _CHECKS.get(call.op._opname.removesuffix("_")) if call.op.namespace == "aten" else None
    if check is None or returned[0].is_complex():
        raise Unchecked("it is random, and there is no test of its distribution")
    source = call.first("out", "self", "input")
    dtype = call.first("dtype") or (source.dtype if isinstance(source, Tensor) and check is not _multinomial else None)
    if dtype and returned[0].dtype != dtype:
        raise Violation(f"gives a result that is {returned[0].dtype}, and should be {dtype}")
    if returned[0].numel():
        check(call, *returned)


def _resolution(x: Tensor) -> float:
    return float(torch.finfo(x.dtype).eps) if x.is_floating_point() else 0.0


def _follows(name: str, cdf: Callable[[Tensor], Tensor], values: Tensor, margin: Tensor | float) -> None:
    if not values.isfinite().all():
        raise Violation("gives values that are not finite")
    if chance.is_implausibly_uneven(cdf(values - margin), cdf(values + margin)):
        found = f"mean {float(values.mean()):.3g}, from {float(values.min()):.3g} to {float(values.max()):.3g}"
        raise Violation(f"gives values that are not {name}: {found}")


def _between(x: Tensor, low: float, high: float, margin: float) -> None:
    if not ((x >= low - margin) & (x <= high + margin)).all():
        raise Violation(f"gives values outside {low:g} to {high:g}")


def _uniform(call: HostCall, x: Tensor) -> None:
    low, high = call.first("from", default=0.0), call.first("to", default=1.0)
    margin = _resolution(x) * max(abs(low), abs(high))
    _between(x.double(), low, high, margin)
    if high > low:
        _follows("uniform", lambda values: ((values - low) / (high - low)).clamp(0, 1), x.double(), margin)


def _integers(call: HostCall, x: Tensor) -> None:
    low, high = call.first("low", "from", default=0), call.first("high", "to")
    if not (x.double() == x.double().round()).all():
        raise Violation("gives values that are not integers")
    high = math.inf if high is None else int(high)
    margin = _resolution(x) * float(x.double().abs().max())
    _between(x.double(), low, high - 1, margin)
    if high - low <= _EVEN_INTEGERS:
        _follows("uniform", lambda values: ((values + 0.5 - low) / (high - low)).clamp(0, 1), x.double(), 0.5 + margin)


def _normal(call: HostCall, x: Tensor) -> None:
    mean, deviation = (
        torch.as_tensor(call.first(name, default=default), dtype=torch.float64).expand(x.shape)
        for name, default in (("mean", 0.0), ("std", 1.0))
    )
    varies = (deviation > 0) & deviation.isfinite() & mean.isfinite()
    if not varies.any():
        return
    standardised = ((x.double() - mean) / deviation)[varies]
    floor = torch.finfo(x.dtype).tiny
    margin = 2 * ((_resolution(x) * (x.double().abs() + deviation) + floor) / deviation)[varies]
    _follows("normal, once standardised", torch.special.ndtr, standardised, margin)
    if chance.is_implausible_variance(standardised, float(margin.mean())):
        raise Violation(f"gives {float(standardised.square().mean().sqrt()):.3g} times the deviation asked for")


def _exponential(call: HostCall, x: Tensor) -> None:
    scaled = x.double() * call["lambd"]
    _between(scaled, 0, math.inf, 0)
    _follows("exponential", lambda values: 1 - (-values.clamp(min=0)).exp(), scaled, _resolution(x) * (1 + scaled))


def _coins(mask: Tensor, probability: Tensor | float) -> None:
    slack = _resolution(probability) if isinstance(probability, Tensor) else 0.0
    chances = torch.as_tensor(probability, dtype=torch.float64)
    is_one = mask == 1
    if not ((mask == 0) | is_one).all():
        raise Violation("gives values other than 0 and 1")
    parts = [(is_one, chances)]
    if chances.dim():  # in parts, so that a kernel which ignores where the chances are high is caught
        chances = chances.expand(mask.shape)
        bands = chances == 0, (chances > 0) & (chances < 0.5), (chances >= 0.5) & (chances < 1), chances == 1
        parts = [(is_one[band], chances[band]) for band in bands]
    for ones, their_chances in parts:
        hits, trials = int(ones.count_nonzero()), ones.numel()
        if trials and chance.is_implausible_rate(hits, trials, wanted := float(their_chances.mean()), slack):
            raise Violation(f"gives 1 for {hits} of {trials} elements, at a probability of {wanted:.3g}")


def _bernoulli(call: HostCall, x: Tensor) -> None:
    _coins(x, call.first("p", "self"))


def _dropout(call: HostCall, output: Tensor, mask: Tensor) -> None:
    keep = call["p"] if call.op._opname == "_fused_dropout" else 1.0 if call["train"] is False else 1 - call["p"]
    _coins(mask, keep)
    expected = call.first("input", "self").double() * mask / (keep or 1)
    if (difference := compare(output, expected, policies.one_op(output))).is_wrong:
        raise Violation(f"{difference.words}, given its own mask")


def _permutation(call: HostCall, x: Tensor) -> None:
    in_order = torch.arange(call["n"]).to(x.dtype)
    if not torch.equal(x.sort().values, in_order):
        raise Violation("gives no permutation")
    if call["n"] > 12 and torch.equal(x, in_order):  # 13! is over a billion
        raise Violation("does not shuffle")


def _multinomial(call: HostCall, x: Tensor) -> None:
    weights, chosen = torch.atleast_2d(call["self"].double()), torch.atleast_2d(x)
    _between(chosen, 0, weights.shape[1] - 1, 0)
    enough = (weights > 0).sum(1, keepdim=True) >= (1 if call["replacement"] else chosen.shape[1])
    if ((weights.gather(1, chosen) == 0) & enough).any():
        raise Violation("chooses a category whose probability is zero")
    if not call["replacement"]:
        if (chosen.sort(1).values.diff(dim=1) == 0).any():
            raise Violation("chooses a category twice, without replacement")
        chosen = chosen[:, :1]
    shares = weights / weights.sum(1, keepdim=True)
    within = torch.rand(chosen.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    ranks = shares.cumsum(1).gather(1, chosen) - within * shares.gather(1, chosen)
    margin = 4 * _resolution(call["self"])
    if chance.is_implausibly_uneven(ranks - margin, ranks + margin):
        raise Violation("does not follow its probabilities")


_CHECKS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("uniform", "rand", "rand_like"), _uniform),
    **dict.fromkeys(("random", "randint", "randint_like"), _integers),
    **dict.fromkeys(("normal", "normal_functional", "randn", "randn_like"), _normal),
    "native_dropout": _dropout,
    "_fused_dropout": _dropout,
    "bernoulli": _bernoulli,
    "exponential": _exponential,
    "multinomial": _multinomial,
    "randperm": _permutation,
}
