"""Compares a run of a block with the CPU's. Scripts hold these functions' source, as they do that of `ways`."""

import inspect
from collections.abc import Callable, Sequence

import torch

from pytest_amdgpu.suites.compiling.program import Sizes
from pytest_amdgpu.suites.compiling.ways import Block, Run, evaluate


def difference(found: torch.Tensor, usual: torch.Tensor, exact: torch.Tensor, limit: float, margin: float) -> str:
    """`usual` is the CPU's result in the same dtype, and shows what rounding does. `exact` is from float64."""
    if (found.dtype, found.shape) != (usual.dtype, usual.shape):
        return f"is {found.dtype} of {list(found.shape)}, and should be {usual.dtype} of {list(usual.shape)}"
    if usual.is_floating_point():
        found, exact = found.double(), exact.double()
        size, noise, error = (x.nan_to_num(0, 0, 0) for x in (exact, usual - exact, found - exact))
        slack = limit * size.square().mean().sqrt() + margin * noise.abs().max()
        wrong = ~torch.isclose(found, exact, rtol=limit, atol=float(slack), equal_nan=True)
        if not wrong.any() and error.norm() > limit * size.norm() + margin * noise.norm():
            return f"is {float(error.norm() / size.norm()):.2%} off as a whole"
    else:
        wrong = found != exact
    if not wrong.any():
        return ""
    first = tuple(wrong.nonzero()[0].tolist())
    values = f"at {list(first)} it is {found[first].item()}, and should be {exact[first].item()}"
    return f"is wrong in {int(wrong.sum()):,} of {wrong.numel():,} elements: {values}"


def first_difference(
    run: Run,
    block: Block,
    make_inputs: Callable[..., list[torch.Tensor]],
    calls: Sequence[Sizes],
    backward: bool,
    limit: float,
    margin: float,
) -> str:
    """Each call has fresh inputs. Returns "" if all are right."""
    for number, sizes in enumerate(calls, 1):
        torch.default_generator.manual_seed(number)
        inputs = dict(zip(inspect.signature(block).parameters, make_inputs(*sizes), strict=True))
        ends = evaluate(block, inputs, {}) if backward else {}
        upstream = {name: torch.randn(x.shape).to(x.dtype) for name, x in ends.items() if x.is_floating_point()}
        usual = evaluate(block, inputs, upstream)
        exact = evaluate(
            block, {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}, upstream
        )
        found = run(inputs, upstream)
        for name in usual:
            wrong = difference(found[name], usual[name], exact[name], limit, margin) if name in found else "is missing"
            if wrong:
                return f"{name} {wrong} (call {number}; batch, tokens and width {sizes})"
    return ""
