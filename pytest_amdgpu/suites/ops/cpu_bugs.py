"""The CPU has repeatable bugs too. These are the ways in which one is told from a fault of the device."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from packaging.version import Version

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.numerics.tracing import PlainDispatchMode
from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.contract import META, results_on_meta
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import Form, output_forms


class Decomposed(PlainDispatchMode):
    """Runs each op by torch's decomposition of it, where there is one, which shares no code with the CPU's kernel."""

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch_private.decompositions.get(func, func)(*args, **(kwargs or {}))


def forms_by_the_rules(entry: Entry, case: Case) -> dict[str, Form]:
    """The dtypes and shapes of the outputs on the meta device; none if it can't tell."""
    with contextlib.suppress(Exception):
        return output_forms(results_on_meta(entry, case), META)
    return {}


@dataclass(frozen=True)
class CpuFault:
    """One that no decomposition shows."""

    summary: str
    affects: Callable[[str], bool]
    is_triggered: Callable[[Case], bool]
    is_present: Callable[[], bool]


@cache
def _scales_by_another_count() -> bool:
    weight = torch.ones(4, 1, requires_grad=True)
    bags = torch.nn.functional.embedding_bag(torch.tensor([[1, 1, 3]]), weight, mode="sum", scale_grad_by_freq=True)
    return bool(torch.autograd.grad(bags.sum(), weight)[0][3] != 1)


def _loses_nan() -> bool:
    # The result is an uninitialised variable, so before the fix even a right answer is luck.
    is_older = Version(torch.__version__).release < (2, 14)
    return is_older or not torch.special.chebyshev_polynomial_u(torch.tensor(math.nan), 3).isnan()


CPU_FAULTS = (
    CpuFault(
        "with scale_grad_by_freq, this torch's CPU kernel divides by the count of another index",
        traits.named("embedding_bag"),
        lambda case: case.backward and bool(case.kwargs.get("scale_grad_by_freq")),
        _scales_by_another_count,
    ),
    CpuFault(
        "for NaN, this torch's CPU kernel returns an uninitialised value",
        traits.named(r"special\.\w*polynomial\w*"),
        lambda case: any(operand.value.isnan().any() for operand in case.operands),
        _loses_nan,
    ),
)


def known_cpu_fault(entry: Entry, case: Case) -> str:
    """Describes the bug in this torch's CPU kernel that a case sets off, or returns ""."""
    for fault in CPU_FAULTS:
        if fault.affects(entry.name) and fault.is_triggered(case) and fault.is_present():
            return fault.summary
    return ""
