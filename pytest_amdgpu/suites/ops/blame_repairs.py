"""For each silent fault of PyTorch's, how to undo it, and nothing else, in what a device has computed.

A wrong result is put down to a fault only if it is right once that fault is undone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.sample_data import weights
from pytest_amdgpu.checks.blame.triggers import HALF_OVERFLOW, as_list
from pytest_amdgpu.checks.blame.witnesses import FLOAT32_SIXTH_ERROR
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import Observation, afterwards_name, gradient_name, identical, surroundings_name
from pytest_amdgpu.suites.ops.gradients import upstream_for


@dataclass(frozen=True)
class Evidence:
    entry: Entry
    case: Case
    arguments: dict[str, Any]
    """The case's, by name."""
    expected: Observation
    actual: Observation

    def afterwards(self, operand: Operand) -> str:
        return afterwards_name(self.case, operand)

    def gradient(self, operand: Operand) -> str:
        return gradient_name(self.case, operand)

    def excuse(self, name: str, where: Tensor) -> None:
        self.actual.values[name] = torch.where(where, self.expected.values[name], self.actual.values[name])

    def excuse_everywhere(self, where: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`where` takes the actual and the expected values of a result."""
        for name, expected in self.expected.values.items():
            self.excuse(name, where(self.actual.values[name], expected))


def _read_out_as_contiguous(evidence: Evidence) -> None:
    expected, actual = evidence.expected, evidence.actual
    for out in as_list(evidence.arguments["out"]):
        if out.value.is_contiguous():
            continue
        name, around = evidence.afterwards(out), surroundings_name(evidence.case, out)
        memory = actual.untouched[around].clone()
        out.view_of(memory).copy_(actual.values[name])
        written = memory.view(-1).narrow(0, out.value.storage_offset(), out.value.numel())
        values = written.clone().view(out.value.shape)
        written.copy_(out.base.view(-1).narrow(0, out.value.storage_offset(), out.value.numel()))
        if identical(memory, out.base):  # nothing else was written
            if "output" in actual.values and identical(actual.values["output"], actual.values[name]):
                actual.values["output"] = values
            actual.values[name], actual.untouched[around] = values, expected.untouched[around]


def _shift_gradient_back(evidence: Evidence) -> None:
    x = evidence.arguments["input"]
    name = evidence.gradient(x)
    repaired = evidence.expected.values[name].clone()  # its last rows and columns were shifted out of sight
    target, source = repaired, evidence.actual.values[name]
    for dim, padding in zip(range(2, x.value.dim()), as_list(evidence.arguments["padding"]) * 2, strict=False):
        kept = max(source.shape[dim] - padding, 0)
        target, source = target.narrow(dim, 0, kept), source.narrow(dim, source.shape[dim] - kept, kept)
    target.copy_(source)
    evidence.actual.values[name] = repaired


def _restore_bias_gradient(evidence: Evidence) -> None:
    name = evidence.gradient(evidence.arguments["bias"])
    evidence.excuse(name, ~evidence.actual.values[name].any())


def _update_statistics(evidence: Evidence) -> None:
    for statistic in (evidence.arguments["running_mean"], evidence.arguments["running_var"]):
        name = evidence.afterwards(statistic)
        if not statistic.value.is_contiguous() and name in evidence.actual.values:
            evidence.excuse(name, (evidence.actual.values[name] == statistic.value).all())


def _keep_dimensions(evidence: Evidence) -> None:
    expected, actual = evidence.expected, evidence.actual
    for name, value in expected.values.items():
        if actual.values[name].dim() == 0 and actual.values[name].dtype == value.dtype:
            actual.values[name] = actual.values[name].reshape(value.shape)
            actual.forms[name] = actual.forms[name]._replace(shape=tuple(value.shape))


def _use_an_exact_sixth(evidence: Evidence) -> None:
    evidence.excuse_everywhere(lambda actual, right: actual.isclose(right * (1 + FLOAT32_SIXTH_ERROR), 1e-9, 1e-14))


def _count_without_overflow(evidence: Evidence) -> None:
    x, mask = evidence.arguments["input"].value, evidence.arguments.get("mask")
    counted = ~x.isnan() if evidence.entry.name == "nanmean" else mask.value if mask else torch.tensor(True)
    counts = counted.expand(x.shape).sum(evidence.arguments.get("dim"))
    # A sum that overflows too gives inf / inf.
    sum_overflows = evidence.expected.values["output"].double().abs().reshape(counts.shape) * counts >= HALF_OVERFLOW
    evidence.excuse_everywhere(
        lambda actual, _: (
            (counts >= HALF_OVERFLOW).reshape(actual.shape)
            & torch.where(sum_overflows.reshape(actual.shape), actual.isnan(), actual == 0)
        )
    )


def _unround_coordinates(evidence: Evidence) -> None:
    image, grid = evidence.arguments["input"], evidence.arguments["grid"]
    sizes = torch.tensor(image.value.shape[:-3:-1], dtype=torch.float64)
    extent = sizes - 1 if evidence.arguments.get("align_corners") else sizes
    offset = (sizes - 1 - extent) / 2
    exact = (grid.value.double() + 1) * extent / 2 + offset
    rounded = exact.half().double() + 1e-9  # so that converting it back leaves it in the same pixel
    moved = ((rounded - offset) * 2 / extent.clamp(min=1) - 1).requires_grad_()
    case = evidence.case.swap({image: image.value.double(), grid: moved})
    output = evidence.entry.function(*case.args, **case.kwargs)
    (slopes,) = torch.autograd.grad(output, moved, upstream_for(output, weights(output.shape, 0), case.upstream))
    name = evidence.gradient(grid)
    crosses = (rounded.floor() != exact.floor()).any(-1, keepdim=True)
    evidence.excuse(name, crosses & ((evidence.actual.values[name] - slopes).abs() <= 0.01 * slopes.abs().max()))


def _underflow_to_zero(evidence: Evidence) -> None:
    evidence.excuse_everywhere(lambda actual, right: actual.isnan() & (right.abs() < torch.finfo(torch.float32).tiny))


def _restore_input(evidence: Evidence) -> None:
    x = evidence.arguments["input"]
    x.view_of(evidence.actual.untouched[evidence.afterwards(x)]).copy_(x.value)


REPAIRS: dict[str, Callable[[Evidence], None]] = {
    "out-strides-ignored": _read_out_as_contiguous,
    "avg-pool-out-strides": _read_out_as_contiguous,
    "avg-pool-channels-last-padding": _shift_gradient_back,
    "batch-norm-bias-without-weight": _restore_bias_gradient,
    "batch-norm-strided-statistics": _update_statistics,
    "aminmax-keepdim": _keep_dimensions,
    "float32-one-sixth": _use_an_exact_sixth,
    "half-mean-count-overflow": _count_without_overflow,
    "grid-sample-half-coordinates": _unround_coordinates,
    "zeta-underflow-nan": _underflow_to_zero,
    "eig-overwrites-input": _restore_input,
}
