"""Finds the failing cases of a cell that a known issue of PyTorch's explains. It runs in the worker."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.sample_data import weights
from pytest_amdgpu.base.trees import map_leaves
from pytest_amdgpu.checks.blame.evidence import Evidence
from pytest_amdgpu.checks.blame.matcher import Matcher
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.process.steps import Context, Step
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.comparison import Reference
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import CPU, afterwards_name, gradient_name, observe, surroundings_name
from pytest_amdgpu.suites.ops.families import cases_for
from pytest_amdgpu.suites.ops.gradients import upstream_for
from pytest_amdgpu.suites.ops.tasks import seeds_for
from pytest_amdgpu.suites.ops.verdict import compare


def plan_blame(context: Context, cell: OpCell, issue_id: str, failures: dict[int, bool]) -> Iterator[Step]:
    """The steps keep the indices of the cell's cases."""
    device = context.backend.device
    torch.set_num_threads(1)

    def judge(case: Case, raised: bool) -> Outcome:
        try:
            evidence = _CaseEvidence(seeds.entry, case)
            explained = matcher.matches(evidence.arguments) and (raised or evidence.is_repaired_by(matcher, device))
        except Exception:  # it went wrong in some other way
            explained = False
        return Outcome(status=None, origin="pytorch", known_fault=issue_id) if explained else Outcome(status=None)

    with without_tf32():
        seeds = seeds_for(cell)
        matcher = Matcher(KNOWN_ISSUES[issue_id], device, seeds.dtype, seeds.name)
        indices = range(max(failures) + 1)
        for index, (family, kind, case) in zip(indices, cases_for(seeds, cell.families), strict=False):
            label = f"the probe of {issue_id}" if index in failures else None
            yield Step(partial(judge, case, failures.get(index, False)), family, kind, partial(_given, label))


def _given(label: str | None) -> str | None:
    return label


class _CaseEvidence(Evidence):
    """A case of the ops suite, as a known issue's signature sees it."""

    def __init__(self, entry: Entry, case: Case) -> None:
        self.op, self._entry, self._case = entry.name, entry, case
        parameters = entry.signatures.parameters(case)
        named = {name: parameter.value_in(case) for name, parameter in parameters.items()}
        unnamed = {} if parameters else {f"argument {number}": value for number, value in enumerate(case.args)}
        tensors = {x: x.value.detach().requires_grad_(x.requires_grad) for x in case.operands}
        self._operands = {id(tensor): operand for operand, tensor in tensors.items()}
        arguments: dict[str, Any] = map_leaves(
            lambda leaf: tensors.get(leaf, leaf) if isinstance(leaf, Operand) else leaf,
            named | unnamed | case.kwargs | {"input": case.args[0]},
        )
        if case.upstream:  # only its layout counts
            like = case.operands[0].value.contiguous()
            arguments["grad_output"] = upstream_for(like, like, case.upstream)
        self.arguments = arguments

    def is_repaired_by(self, matcher: Matcher, device: torch.device) -> bool:
        """Runs the case. Whether it is wrong, as the issue makes it every time, and right once that is undone."""
        self._on_cpu = observe(self._entry, self._case, CPU)
        self._on_device = observe(self._entry, self._case, device, changed=self._on_cpu.changed)
        self.expected, self.actual = self._on_cpu.values, self._on_device.values
        if not matcher.signature.repair or self._agrees():
            return False
        matcher.signature.repair(self)
        return self._agrees()

    def _agrees(self) -> bool:
        """Whether all that the device did is right, by the suite's own tolerances."""
        return compare(self._on_device, Reference(self._entry, self._case, self._on_cpu)) is None

    def afterwards(self, argument: Tensor) -> str:
        return afterwards_name(self._case, self._operands[id(argument)])

    def gradient(self, argument: Tensor) -> str:
        return gradient_name(self._case, self._operands[id(argument)])

    def memory(self, argument: Tensor) -> tuple[Tensor, Tensor]:
        operand = self._operands[id(argument)]
        after = self._on_device.untouched[surroundings_name(self._case, operand)].clone()
        operand.view_of(after).copy_(self.actual[self.afterwards(argument)])
        return operand.base.clone().view(-1), after.view(-1)

    def gradient_with(self, replacements: Mapping[str, Tensor], of: str) -> Tensor:
        case = self._case.swap({self._operands[id(self.arguments[name])]: x for name, x in replacements.items()})
        output = self._entry.function(*case.args, **case.kwargs)
        upstream = upstream_for(output, weights(output.shape, 0), case.upstream)
        return torch.autograd.grad(output, replacements[of], upstream)[0]

    def excuse_writes_around(self, argument: Tensor) -> None:
        name = surroundings_name(self._case, self._operands[id(argument)])
        self._on_device.untouched[name] = self._on_cpu.untouched[name]

    def excuse_writes_into(self, argument: Tensor) -> None:
        operand = self._operands[id(argument)]
        operand.view_of(self._on_device.untouched[self.afterwards(argument)]).copy_(operand.value)

    def excuse_shape(self, name: str) -> None:
        shape, forms = tuple(self.expected[name].shape), self._on_device.forms
        self.actual[name], forms[name] = self.actual[name].reshape(shape), forms[name]._replace(shape=shape)
