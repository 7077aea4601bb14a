"""Estimates a call's size and arithmetic from its shapes alone, to decide whether it may run. It imports no torch."""

import itertools
import math
import re
from typing import Any, NamedTuple

from pytest_amdgpu.numerics.call import Argument, Call, Items

_TAKES_ITS_RESULTS_SIZE = re.compile(r"(new_)?(zeros|ones|full)|rand(n|int)?|(select|slice|unfold)_backward")
_WINDOW_OR_OUTPUT_SIZE = re.compile(r"_?upsample.*(?<!backward)|im2col|repeat")


class Cost(NamedTuple):
    """Of one call, with its backward pass if it has one."""

    elements: int
    """In its operands and results, and in attention's scores."""
    flops: int
    """In its products."""


def cost_of(call: Call) -> Cost:
    """A call that fits no pattern, as an invalid one may not, costs what its operands do."""
    operands = sum(spec.offset + max(spec.span, math.prod(spec.shape)) for spec in call.specs)
    try:
        results, flops = _results_and_flops(call)
    except (ValueError, TypeError, IndexError, ZeroDivisionError):
        results, flops = operands, 0
    return Cost(2 * (operands + results), 3 * flops) if call.backward else Cost(operands + results, flops)


def _results_and_flops(call: Call) -> tuple[int, int]:
    op, shapes = call.path[1], [spec.shape for spec in call.specs]
    args: list[Any] = list(call.args)
    if op in ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "_int_mm", "_scaled_mm"):
        left, right = shapes[1:3] if "add" in op else shapes[:2]
        results = math.prod(left[:-1]) * right[-1]
        return results, 2 * results * left[-1]
    if op == "convolution":
        (batch, _, *space), weight, step = shapes[0], shapes[1], math.prod(_integers(args[3]))
        if str(args[6]) == "True":  # transposed
            positions = batch * math.prod(space)
            return positions * step * weight[1] * args[8], 2 * positions * math.prod(weight)
        padding, dilation = (_integers(each) * len(space) for each in args[4:6])  # one number may stand for all axes
        axes = zip(space, weight[2:], padding, dilation, strict=False)
        positions = batch * math.ceil(math.prod(size + 2 * pad - gap * (k - 1) for size, k, pad, gap in axes) / step)
        return positions * weight[0], 2 * positions * math.prod(weight)
    if op == "convolution_backward":
        batch, _, *space = shapes[1 if str(args[7]) == "True" else 0]
        return math.prod(shapes[1]) + math.prod(shapes[2]), 4 * batch * math.prod(space) * math.prod(shapes[2])
    if op == "scaled_dot_product_attention":
        scores = math.prod(shapes[0][:-1]) * shapes[1][-2]
        return math.prod(shapes[0]) + scores, 4 * scores * shapes[0][-1]
    if op in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return math.prod(shapes[0]), 2 * math.prod(shapes[0][:-1]) * sum(map(math.prod, shapes[1:]))
    if op == "embedding":
        return math.prod(shapes[1]) * shapes[0][1], 0
    if op == "embedding_dense_backward":
        return args[2] * shapes[0][-1], 0
    if op == "arange":
        return max(abs(int(float(str(argument)))) for argument in args), 0
    sizes = next((_integers(argument) for argument in args if isinstance(argument, Items)), [])
    if _TAKES_ITS_RESULTS_SIZE.fullmatch(op):
        return math.prod(sizes), 0
    if _WINDOW_OR_OUTPUT_SIZE.fullmatch(op):
        return math.prod(sizes) * math.prod(shapes[0][:2] if "upsample" in op else shapes[0]), 0
    return _broadcast_size(shapes), 0


def _integers(argument: Argument) -> list[int]:
    return [item for item in argument.items if isinstance(item, int)] if isinstance(argument, Items) else []


def _broadcast_size(shapes: list[tuple[int, ...]]) -> int:
    axes = [set(sizes) - {1} for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        return max(map(math.prod, shapes))
    return math.prod(size for sizes in axes for size in sizes)
