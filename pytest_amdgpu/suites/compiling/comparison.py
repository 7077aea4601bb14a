"""Compares a run of a block with the CPU's. Scripts hold this function's source, as they do that of `ways`."""

import inspect
from collections.abc import Callable, Sequence

import torch

from pytest_amdgpu.numerics.compare import compare, compare_input
from pytest_amdgpu.numerics.policies import for_block
from pytest_amdgpu.suites.compiling.program import Sizes
from pytest_amdgpu.suites.compiling.ways import Block, Run, evaluate


def first_difference(
    run: Run,
    block: Block,
    make_inputs: Callable[..., list[torch.Tensor]],
    calls: Sequence[Sizes],
    backward: bool,
    tolerance: float,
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
        call = f"(call {number}; batch, tokens and width {sizes})"
        for name in usual:
            if name not in found:
                return f"{name} is missing {call}"
            difference = compare(found[name], exact[name], for_block(usual[name], exact[name], tolerance))
            if difference.is_wrong:
                return f"{name} {difference.words} {call}"
        for name, before in inputs.items():
            if (difference := compare_input(found[f"{name} afterwards"], before)).is_wrong:
                return f"the input {name} has changed, and {difference.words} {call}"
    return ""
