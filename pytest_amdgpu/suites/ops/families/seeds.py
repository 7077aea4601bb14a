"""The samples of one cell from which the families derive their cases."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.process.steps import Announce, unannounced
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.contract import Contract, is_empty
from pytest_amdgpu.suites.ops.depth import LARGEST_SAMPLE, SAMPLES_READ
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import CPU, call, place

Cases = Iterator[tuple[str, Case]]
"""Cases, each with its kind."""

_LARGEST_SEED = 20_000
_CANDIDATES = 24


class Seeds:
    """Gives the case families an op's valid samples in one dtype, and tries derived cases on the CPU."""

    def __init__(
        self,
        entry: Entry,
        dtype: torch.dtype,
        backward: bool,
        depth: str,
        partners: Sequence[torch.dtype],
        avoided: Sequence[str] = (),
        announce: Announce = unannounced,
    ) -> None:
        self.avoided, self._announce = avoided, announce
        self.begin(entry.source)
        self.entry, self.dtype, self.backward, self.depth, self.partners = entry, dtype, backward, depth, partners
        self.name, self.category, self.exact = entry.name, entry.listing.category, entry.listing.exact
        self.rejection = ""
        try:
            samples = entry.samples(dtype, backward, SAMPLES_READ[depth])
            ours = entry.source != "opinfo"
            self.samples = [sample for sample in samples if ours or sample.size <= LARGEST_SAMPLE[depth]] or samples[:1]
        except Exception as error:
            self.samples, self.rejection = [], f"its samples can't be made on the CPU ({error})"

    def begin(self, family: str) -> None:
        """From here on, a crash or a hang of the CPU is charged to this family."""
        self._family = family
        self._announce(family, "")

    def may_try(self, case: Case) -> bool:
        """To be asked just before a case runs on the CPU, so that a crash or a hang there costs only that case."""
        self._announce(self._family, label := case.describe(self.name))
        return label not in self.avoided

    def results(self, case: Case) -> list[Any] | None:
        """The forward results on the CPU, or None if the case is invalid."""
        if not self.may_try(case):
            self.rejection = "the CPU crashes or hangs"
            return None
        try:
            results = call(self.entry, case, place(case, CPU))
        except Exception as error:
            self.rejection = "on the CPU it raises " + str(error).partition("\n")[0][:200]
            return None
        if self.backward and not any(getattr(result, "requires_grad", False) for result in results):
            self.rejection = "no output has a gradient"
            return None
        return results

    @cached_property
    def first_valid(self) -> Case | None:
        return next((sample for sample in self.samples if self.results(sample) is not None), None)

    @cached_property
    def _ranked(self) -> list[Case]:
        usable = [
            sample
            for sample in self.samples
            if sample.size <= _LARGEST_SEED
            and all(x.base.layout == torch.strided and x.value.numel() for x in sample.operands)
        ]
        candidates = most_varied(sorted(usable, key=_richness, reverse=True), _CANDIDATES)
        return [case for case in candidates if (results := self.results(case)) is not None and not is_empty(results)]

    @cached_property
    def contract(self) -> Contract:
        return Contract(self.entry, self._ranked)

    def take(self, count: int, where: Callable[[Case], object] = lambda case: True) -> list[Case]:
        """A few rich samples that differ from one another. `count` is for standard depth."""
        count = {"quick": 1, "standard": count, "full": 3 * count}[self.depth]
        return [case for case in self._ranked if where(case)][:count]

    def data_operands(self, case: Case) -> list[Operand]:
        """The operands that hold data in the cell's dtype, as opposed to indices and masks."""
        same = [x for x in case.operands if x.base.dtype == self.dtype and not x.on_host]
        if self.dtype.is_floating_point:
            return same
        if self.category in ("elementwise", "matmul", "convolution"):
            mask = self.entry.signatures.parameters(case).get("mask")
            return [x for x in same if mask is None or x is not mask.value_in(case)]
        return [x for x in same if x in leaves(case.args[0])]


def most_varied(cases: Sequence[Case], count: int | None) -> list[Case]:
    """Picks cases one by one, each the one that adds the most to what those before it cover."""
    if count is None or len(cases) <= 1:
        return list(cases)
    remaining = {number: _features(case) for number, case in enumerate(cases)}
    chosen: list[Case] = []
    covered: set[tuple[Any, ...]] = set()
    while remaining and len(chosen) < count:
        # The first pick is the caller's favourite.
        number = max(remaining, key=lambda n: len(remaining[n] - covered)) if chosen else 0
        features = remaining.pop(number)
        covered = set(features) if features <= covered else covered | features
        chosen.append(cases[number])
    return chosen


def _features(case: Case) -> frozenset[tuple[Any, ...]]:
    def kind(value: Any) -> Any:
        if isinstance(value, Operand):
            return value.value.dim(), min(value.value.numel(), 2), value.base.dtype
        return tuple(map(kind, value)) if isinstance(value, list | tuple) else repr(value)

    return frozenset((key, kind(value)) for key, value in (*enumerate(case.args), *case.kwargs.items()))


def _richness(case: Case) -> tuple[int, ...]:
    shapes = [operand.value.shape for operand in case.operands]
    long_axes = [sum(size > 1 for size in shape) for shape in shapes]
    unbroadcast = len(set(shapes)) == 1
    return min(long_axes[0], 2) if shapes else 0, sum(min(axes, 2) for axes in long_axes), unbroadcast, case.size
