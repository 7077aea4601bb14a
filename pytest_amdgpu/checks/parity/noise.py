"""Decides whether rounding explains a result that is beyond its tolerance."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pytest_amdgpu.numerics.compare import Policy, compare, distance, nearby, norm
from pytest_amdgpu.numerics.policies import ELEMENT_MARGIN

_CANCELLATION_MARGIN = 2
"""Where terms cancel, an op may be off by this many times what rounding does to it on the CPU."""
_DRIFT_MARGIN = 3
"""The same, for the part of its error that only rescales the result."""


class Noise:
    """Learns from other correct results how far rounding moves one, and says when that explains the device's."""

    def __init__(self, actual: Tensor, expected: Tensor, policy: Policy) -> None:
        self._actual, self._expected, self._policy = actual, expected, policy
        self._size = norm(expected)
        self._tolerated = (policy.norm or 0.0) * self._size + policy.norm_slack
        self._centre, self._apart = expected, distance(actual, expected)
        self._radius = self._drift = 0.0
        self._allowed = self._tolerated
        self._spread = torch.zeros(expected.shape, dtype=torch.promote_types(expected.dtype, torch.float32))

    @property
    def explains_the_norm(self) -> bool:
        return self._apart <= self._allowed

    def explains_with_cpus(self, own: Tensor, widens: bool) -> bool:
        """The device may be near the CPU's kernel, or if it `widens` the tolerance, up to twice as far off."""
        radius = self._learn(own.to(self._actual.dtype)) if widens else 0.0
        self._radius, self._allowed = radius, max(self._tolerated, _CANCELLATION_MARGIN * radius)
        if self.explains_the_norm and self._fits(self._expected):
            return True
        if (apart := distance(self._actual, own)) < self._apart:
            self._centre, self._apart = own, apart
        return self._apart <= self._tolerated and self._fits(self._centre)

    def explains_with(self, other: Tensor, is_fused: bool) -> bool:
        if math.isinf(self._apart):  # both may overflow inside
            return distance(self._actual, other) <= self._tolerated and self._fits(other)
        self._radius = max(self._radius, self._learn(other))
        self._drift = max(self._drift, _along(other, self._expected))
        # Rounding points every way. An error along the result itself is systematic, however small beside the noise.
        is_measurable = is_fused and self._radius < self._size / 4
        if is_measurable and _along(self._actual, self._centre) > self._tolerated + _DRIFT_MARGIN * self._drift:
            self._allowed = self._tolerated
        else:
            self._allowed = max(self._tolerated, _CANCELLATION_MARGIN * self._radius)
        return self.explains_the_norm and self._fits(self._centre)

    def explains_with_flushed(self, other: Tensor) -> bool:
        """Flushing counts only if the device's result is much nearer to `other`, which has it, than to the truth."""
        apart = compare(self._actual, other, self._policy).error * norm(other) if other.any() else norm(self._actual)
        if not apart <= min(self._apart, distance(other, self._expected)) / 2:
            return False
        self._learn(other)
        return self._fits(other)

    def explains_elements_with(self, other: Tensor) -> bool:
        self._learn(other)
        return self._fits(self._centre)

    def _learn(self, other: Tensor) -> float:
        """Returns its distance from the reference."""
        self._spread = torch.maximum(self._spread, (other - self._expected).abs().nan_to_num(0, 0, 0))
        radius = distance(other, self._expected)
        return radius if math.isfinite(radius) else 0.0

    def _fits(self, centre: Tensor) -> bool:
        """Judges the elements, once the norm has passed."""
        slack = self._policy.element_slack + ELEMENT_MARGIN * nearby(self._spread)
        return not compare(self._actual, centre, replace(self._policy, norm=math.inf, element_slack=slack)).is_wrong


def _along(found: Tensor, expected: Tensor) -> float:
    """The length of the part of the error that only rescales the expected result."""
    size = norm(expected)
    return abs(float(((found.double() - expected) * expected).nan_to_num(0, 0, 0).sum())) / size if size else 0.0
