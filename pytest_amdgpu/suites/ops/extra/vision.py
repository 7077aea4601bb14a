"""torchvision's own kernels."""

from collections.abc import Iterator

import torch

from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.samples import FULL_PRECISION, Maker, sampled_entry


def entries() -> Iterator[Entry]:
    try:
        from torchvision import ops
    except Exception:  # a torchvision for another torch raises RuntimeError
        return
    yield sampled_entry("torchvision.ops.nms", ops.nms, _nms, FULL_PRECISION)
    yield sampled_entry("torchvision.ops.roi_align", ops.roi_align, _roi_align, FULL_PRECISION, differentiable=True)
    yield sampled_entry(
        "torchvision.ops.deform_conv2d", ops.deform_conv2d, _deform_conv, FULL_PRECISION, differentiable=True
    )


def _boxes(new: Maker, count: int, extent: float) -> torch.Tensor:
    corners = new((count, 2), 0, extent / 2).value
    return torch.cat([corners, corners + new((count, 2), extent / 8, extent / 2).value], 1)


def _nms(new: Maker) -> Iterator[Case]:
    for count, threshold in ((10, 0.31), (65, 0.53), (300, 0.21), (0, 0.5)):
        scores = (torch.arange(count) * 37 % 307).to(new.dtype)  # no ties, whose order is not fixed
        yield new.case(Operand(_boxes(new, count, 100)), Operand(scores), threshold)


def _roi_align(new: Maker) -> Iterator[Case]:
    for count, ratio, aligned in ((3, 2, False), (9, -1, True), (0, 2, True)):
        regions = torch.cat([(torch.arange(count) % 2).to(new.dtype)[:, None], _boxes(new, count, 22)], 1)
        yield new.case(new((2, 3, 11, 13)), Operand(regions), (3, 4), 0.5, ratio, aligned)


def _deform_conv(new: Maker) -> Iterator[Case]:
    yield new.case(new((2, 4, 7, 8)), new((2, 18, 5, 6), -1.5, 1.5), new((3, 4, 3, 3)))
    operands = new((1, 4, 7, 8)), new((1, 36, 4, 4), -1.5, 1.5), new((6, 2, 3, 3)), new((6,))
    yield new.case(*operands, stride=(2, 2), padding=(1, 1), mask=new((1, 18, 4, 4), 0, 1))
