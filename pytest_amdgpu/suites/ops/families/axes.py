"""Finds which of a sample's axes have to change size together, by trying them on the CPU."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.families.seeds import Seeds
from pytest_amdgpu.suites.ops.samples import uniform_operand

Axis = tuple[int | str, int]
"""An operand's number and one of its axes, or the key of an argument that is a shape and an index into it."""
Group = tuple[Axis, ...]

_MOST_TRIES = 48
_MOST_OPERANDS = 8


@dataclass
class Resizer:
    """Derives cases of other sizes from one sample, and keeps its operands' shapes consistent."""

    seeds: Seeds
    seed: Case

    def __post_init__(self) -> None:
        self._shapes: dict[int | str, tuple[int, ...]] = {
            n: tuple(x.value.shape) for n, x in enumerate(self.seed.operands)
        }
        arguments = {f"#{position}": value for position, value in enumerate(self.seed.args)} | self.seed.kwargs
        self._shapes.update({key: tuple(value) for key, value in arguments.items() if self._is_shape(key, value)})
        self.groups = list(self._find_groups()) if len(self.seed.operands) <= _MOST_OPERANDS else []

    def length(self, group: Group) -> int:
        owner, axis = group[0]
        return self._shapes[owner][axis]

    def build(self, lengths: dict[Group, int], variant: int = 0) -> Case:
        shapes = self._resized(lengths)
        case = self.seed.swap(
            {
                operand: self.refill(operand, shapes[n], 2 * n + variant)
                for n, operand in enumerate(self.seed.operands)
                if shapes[n] != self._shapes[n]
            }
        )
        args = tuple(shapes.get(f"#{position}", value) for position, value in enumerate(case.args))
        return replace(case, args=args, kwargs={key: shapes.get(key, value) for key, value in case.kwargs.items()})

    def elements(self, lengths: dict[Group, int]) -> int:
        return sum(math.prod(shape) for owner, shape in self._resized(lengths).items() if isinstance(owner, int))

    def result_elements(self, lengths: dict[Group, int]) -> int | None:
        results = self.seeds.results(self.build(lengths))
        return None if results is None else sum(r.numel() for r in results if isinstance(r, torch.Tensor))

    def refill(self, operand: Operand, shape: tuple[int, ...], seed: int) -> Operand:
        """New data within the range of the old, which keeps indices valid and values in the op's domain."""
        value = operand.value
        if value.is_complex() or value.numel() == 0:
            return operand.holding(torch.ones(shape, dtype=value.dtype))
        finite = value.double().nan_to_num(0, 0, 0)
        low, high = float(finite.min()), float(finite.max())
        if value.dtype == torch.bool:
            low, high = 0, 1
        elif traits.multiplies_along(self.seeds.name) and operand in self.seeds.data_operands(self.seed):
            low, high = (0.98, 1.02) if value.is_floating_point() else (1, 1)
        elif value.is_floating_point() and bool((finite == finite.round()).all()) and value.numel() > 1:
            labels = value.reshape(-1)[torch.arange(math.prod(shape)) % value.numel()]  # such as -1 and 1
            return operand.holding(labels.reshape(shape))
        fresh = uniform_operand(shape, low, high, value.dtype, seed, operand.requires_grad)
        return replace(fresh, on_host=operand.on_host)

    def _is_shape(self, key: str, value: Any) -> bool:
        if not isinstance(value, tuple | list) or not value or not all(type(size) is int for size in value):
            return False
        parameters = self.seeds.entry.signatures.parameters(self.seed).values()
        name = next((p.name for p in parameters if f"#{p.position}" == key), key)
        return name in ("size", "shape", "normalized_shape") and self.seeds.category != "resampling"

    def _resized(self, lengths: dict[Group, int]) -> dict[int | str, tuple[int, ...]]:
        changed = {axis: length for group, length in lengths.items() for axis in group}
        return {
            owner: tuple(changed.get((owner, axis), size) for axis, size in enumerate(shape))
            for owner, shape in self._shapes.items()
        }

    def _find_groups(self) -> Iterator[Group]:
        by_length: dict[int, list[Axis]] = defaultdict(list)
        for owner, shape in self._shapes.items():
            if not self._is_fixed(owner):
                for axis, size in enumerate(shape):
                    by_length[size].append((owner, axis))
        for length, axes in by_length.items():
            if length < 1 or (length == 1 and len(by_length) > 1):  # mostly there to broadcast
                continue
            free = list(axes)
            subsets = (s for count in range(1, len(axes) + 1) for s in itertools.combinations(axes, count))
            # All at once is tried in any case: it is the usual answer for ops with many operands.
            for group in [*itertools.islice(self._plausible(subsets), _MOST_TRIES), tuple(axes)]:
                if set(group) <= set(free) and self.seeds.results(self.build({group: max(2 * length, 4)})):
                    free = [axis for axis in free if axis not in group]
                    yield group

    def _plausible(self, subsets: Iterator[Group]) -> Iterator[Group]:
        """Only square matrices tie two axes of one operand."""
        for subset in itertools.islice(subsets, 4096):
            if self.seeds.category == "linalg" or len({owner for owner, _ in subset}) == len(subset):
                yield subset

    def _is_fixed(self, owner: int | str) -> bool:
        if isinstance(owner, str):
            return False
        operand = self.seed.operands[owner]
        return traits.writes_by_index(self.seeds.name) and operand.base.dtype == torch.int64 and owner > 0
