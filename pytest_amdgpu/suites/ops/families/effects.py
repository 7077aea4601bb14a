"""Whether a change to a case changes the reference. If it doesn't, the case can't show a kernel that ignores it."""

import torch

from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.execution import CPU, Observation, observe
from pytest_amdgpu.suites.ops.families.seeds import Seeds
from pytest_amdgpu.suites.ops.tolerance import PRECISIONS

_TIMES_THE_TOLERANCE = 4


class Effects:
    """Runs cases on the CPU, to tell which are valid and which give different results."""

    def __init__(self, seeds: Seeds) -> None:
        self._seeds = seeds
        self._seen: dict[Case, Observation | None] = {}

    def is_valid(self, case: Case) -> bool:
        return self._observed(case) is not None

    def differ(self, first: Case, second: Case) -> bool:
        """Both are valid, and a device that gave one's result for the other would fail."""
        if (one := self._observed(first)) is None or (other := self._observed(second)) is None:
            return False
        if one.forms != other.forms or one.values.keys() != other.values.keys():
            return True
        return any(_are_apart(value, other.values[name]) for name, value in one.values.items())

    def _observed(self, case: Case) -> Observation | None:
        if case not in self._seen:
            self._seen[case] = self._observe(case)
        return self._seen[case]

    def _observe(self, case: Case) -> Observation | None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # the plan has to be the same every time
            try:
                is_safe = self._seeds.contract.allows(case) and self._seeds.may_try(case)
                return observe(self._seeds.entry, case, CPU) if is_safe else None
            except Exception:
                return None


def _are_apart(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype not in PRECISIONS or not first.numel():
        return not torch.equal(first, second)
    share = _TIMES_THE_TOLERANCE * PRECISIONS[first.dtype].relative
    floor = share * float(first.abs().nan_to_num(0, 0, 0).median())
    return not torch.allclose(first.double(), second.double(), rtol=share, atol=floor, equal_nan=True)
