"""Finds the failing cases of a cell that a known fault of PyTorch's explains. It runs in the worker."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from pytest_amdgpu.base.trees import map_leaves
from pytest_amdgpu.checks.blame.triggers import Arguments, is_triggered
from pytest_amdgpu.checks.blame.witnesses import is_present
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.process.steps import Context, Step
from pytest_amdgpu.results.known_issues import KNOWN_FAULTS, KnownFault
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.ops import gradients
from pytest_amdgpu.suites.ops.blame_repairs import REPAIRS, Evidence
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.comparison import Reference
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import CPU, observe
from pytest_amdgpu.suites.ops.families import cases_for
from pytest_amdgpu.suites.ops.tasks import seeds_for
from pytest_amdgpu.suites.ops.verdict import compare


def plan_blame(context: Context, cell: OpCell, fault_id: str, failures: dict[int, bool]) -> Iterator[Step]:
    """The steps keep the indices of the cell's cases."""
    fault, device = KNOWN_FAULTS[fault_id], context.backend.device
    torch.set_num_threads(1)

    @cache
    def is_witnessed() -> bool:
        return is_present(fault, device, seeds.dtype, seeds.name)

    def judge(case: Case, raised: bool) -> Outcome:
        try:
            explained = _explains(fault, seeds.entry, case, raised, device, is_witnessed)
        except Exception:  # it went wrong in some other way
            explained = False
        return Outcome(status=None, origin="pytorch", known_fault=fault.id) if explained else Outcome(status=None)

    with without_tf32():
        seeds = seeds_for(cell)
        indices = range(max(failures) + 1)
        for index, (family, kind, case) in zip(indices, cases_for(seeds, cell.families), strict=False):
            label = f"the witness of {fault.id}" if index in failures else None
            yield Step(partial(judge, case, failures.get(index, False)), family, kind, partial(_given, label))


def _given(label: str | None) -> str | None:
    return label


def _explains(
    fault: KnownFault, entry: Entry, case: Case, raised: bool, device: torch.device, is_witnessed: Callable[[], bool]
) -> bool:
    named = _named(entry, case)
    if not is_triggered(fault, _as_tensors(named, case)):
        return False
    if not is_witnessed():
        return False
    if raised:
        return True
    expected = observe(entry, case, CPU)
    evidence = Evidence(entry, case, named, expected, observe(entry, case, device, changed=expected.changed))
    if _agrees(evidence):  # so the failure was not this fault, which strikes every time
        return False
    REPAIRS[fault.id](evidence)
    return _agrees(evidence)


def _named(entry: Entry, case: Case) -> dict[str, Any]:
    parameters = entry.signatures.parameters(case)
    named = {name: parameter.value_in(case) for name, parameter in parameters.items()}
    unnamed = {} if parameters else {f"argument {number}": value for number, value in enumerate(case.args)}
    return named | unnamed | case.kwargs | {"input": case.args[0]}


def _as_tensors(named: dict[str, Any], case: Case) -> Arguments:
    def tensor(leaf: Any) -> Any:
        return leaf.value.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Operand) else leaf

    arguments: dict[str, Any] = map_leaves(tensor, named)
    if case.upstream:  # only its layout counts
        like = case.operands[0].value.contiguous()
        arguments["grad_output"] = gradients.upstream_for(like, like, case.upstream)
    return arguments


def _agrees(evidence: Evidence) -> bool:
    """Whether all that the device did is right, by the suite's own tolerances."""
    return compare(evidence.actual, Reference(evidence.entry, evidence.case, evidence.expected)) is None
