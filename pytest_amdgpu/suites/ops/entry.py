"""An op under test, whether OpInfo describes it or we do."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from pytest_amdgpu.numerics.invariants import Invariants, of_op
from pytest_amdgpu.results.catalogue import Listing, catalogue
from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.signature import Signatures


@dataclass(frozen=True, eq=False)
class Entry:
    """One op's function, its sample inputs, and the dtypes and forms that it supports."""

    name: str
    function: Callable[..., Any]
    samples: Callable[[torch.dtype, bool, int | None], list[Case]]
    """Takes the dtype, whether the samples are for backward, and how many to make at most."""
    dtypes: Collection[str]
    backward_dtypes: Collection[str] = ()
    inplace: Callable[..., Any] | None = None
    supports_out: bool = False
    public_name: str = ""
    """Its name under `torch.`, without the variant."""
    aten_name: str = ""
    group: str = ""
    source: str = "opinfo"
    on_device: Callable[..., Any] | None = None
    """What the device runs, if `function` is only a reference."""
    has_narrow_contract: bool = False
    """GPUs take only certain layouts, sizes and values, so no case is derived from its samples."""
    category: str = "other"
    """For an op that is not in the catalogue."""

    @cached_property
    def as_tested(self) -> "Entry":
        return replace(self, function=self.on_device) if self.on_device else self

    @cached_property
    def listing(self) -> Listing:
        return catalogue().get(self.name) or Listing(self.category, [])

    @cached_property
    def signatures(self) -> Signatures:
        return Signatures(self.function, self.public_name, self.aten_name)

    @cached_property
    def invariants(self) -> Invariants:
        return of_op(self.name)
