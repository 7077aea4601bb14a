"""Turns choices into a call: the layouts, magnitudes and settings that every generator shares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_amdgpu.numerics.call import Argument, Backward, Call, Items, Scalar, Setting, TensorSpec
from pytest_amdgpu.suites.search.choices import Draw

CONTIGUOUS = "contiguous"
STRIDED = ("channels-last", "transposed", "permuted", "stepped", "a slice of longer rows", "expanded")
_OFFSET = "at an odd offset"
_MOST_REPEATS = 1024
"""A sum of one number over and over rounds the same way each time, so a correct kernel drifts on longer ones."""
Range = tuple[float, float]
_FLOATS: dict[str, Range] = {
    "ordinary": (-1, 1),
    "all positive": (0.01, 2),
    "all negative": (-2, -0.01),
    "tiny": (-1e-3, 1e-3),
    "far from zero": (28, 32),
    "large": (-100, 100),
    "large and negative": (-2000, -1),
    "very large": (-3e4, 3e4),
}
_FOR_SUMS_IN_FLOAT16 = {name: (low, high) for name, (low, high) in _FLOATS.items() if low >= -100}
_BEYOND_FLOAT16: dict[str, Range] = {"beyond float16's range": (-1e6, 1e6)}
_RANGES: dict[str, dict[str, Range]] = {
    "float16": _FLOATS,
    "int64": {
        "ordinary": (-9, 9),
        "all positive": (1, 1000),
        "all negative": (-1000, -1),
        "beyond 32 bits": (-(2**40), 2**40),
    },
    "bool": {"ordinary": (0, 1), "all false": (0, 0), "all true": (1, 1), "bools viewed from bytes": (0, 3)},
}
CONVOLUTION_SETTINGS: dict[str, Setting] = {"cudnn.benchmark": "cudnn_benchmark", "cudnn off": "cudnn_disabled"}
PRODUCT_SETTINGS: dict[str, Setting] = {"TunableOp": "tunable_op", "hipBLASLt": "blas_lt", "rocBLAS": "blas_plain"}
"""On NVIDIA's cards the last two are cuBLASLt and cuBLAS."""


@dataclass(frozen=True)
class Target:
    """What a cell's calls have in common."""

    dtype: str
    backward: bool = False
    has_libraries: bool = False
    """Whether the device is a `cuda` one, on which settings choose among libraries."""


class Builder:
    """Makes the tensors of one call, and then the call."""

    def __init__(self, draw: Draw, target: Target) -> None:
        self.draw, self.target = draw, target
        self.adds_in_its_dtype = False
        """Set for an op whose partial sums a correct kernel may keep in the dtype, where they could overflow."""
        self._wanted: list[TensorSpec] = []

    def data(self, name: str, shape: Sequence[int], ordinary: Range | None = None) -> TensorSpec:
        """A tensor in the cell's dtype, in any layout and of any magnitude. All of a call's data share the latter."""
        dtype = self.target.dtype
        ranges = _RANGES.get(dtype) or _FLOATS | _BEYOND_FLOAT16
        if dtype == "float16" and self.adds_in_its_dtype:
            ranges = _FOR_SUMS_IN_FLOAT16
        known = self.draw.choices.get("the data")
        magnitude = str(known.value) if known else self.draw.seldom("the data", *ranges)
        return self.weight(name, shape, ordinary if ordinary and magnitude == "ordinary" else ranges[magnitude])

    def weight(self, name: str, shape: Sequence[int], between: Range | None = (-1, 1), dtype: str = "") -> TensorSpec:
        """A tensor that gets a gradient, and whose values stay in their range."""
        self._wanted.append(spec := self.tensor(name, shape, between, dtype))
        return spec

    def optional(self, name: str, shape: Sequence[int], dtype: str = "") -> TensorSpec | None:
        """A weight that may be left out."""
        is_given = self.draw.pick(f"{name} argument", "given", "None") == "given"
        return self.weight(name, shape, dtype=dtype) if is_given else None

    def indices(self, name: str, shape: Sequence[int], below: int, dtypes: Sequence[str] = ("int64",)) -> TensorSpec:
        return self.tensor(name, shape, (0, below - 1), self.draw.seldom(f"{name}'s dtype", *dtypes))

    def mask(self, name: str, shape: Sequence[int]) -> TensorSpec:
        ranges = _RANGES["bool"]
        return self.tensor(name, shape, ranges[self.draw.seldom(f"{name}'s content", *ranges)], "bool")

    def tensor(self, name: str, shape: Sequence[int], between: Range | None, dtype: str = "") -> TensorSpec:
        """A tensor in any layout, which gets no gradient."""
        layout = self.draw.seldom(name, *_LAYOUTS_BY_RANK[min(len(shape), 3)])
        if layout == "expanded" and shape[0] > _MOST_REPEATS:
            layout = CONTIGUOUS
        self.draw.elements += math.prod(shape)
        strides, offset = _strides(shape, layout), int(layout == _OFFSET)
        return TensorSpec(dtype or self.target.dtype, tuple(shape), strides, offset, between=between)

    def call(
        self,
        op: str,
        *args: Any,
        result: Sequence[int] | None = None,
        libraries: dict[str, Setting] | None = None,
        **kwargs: Any,
    ) -> Call:
        """Where the shape of the `result` is given, its gradient comes in any layout too."""
        call = Call(
            op if "::" in op else f"aten::{op}",
            tuple(map(_argument, args)),
            tuple((key, _argument(kwargs[key])) for key in sorted(kwargs)),
            self._settings(libraries or {}),
        )
        if not self.target.backward:
            self.draw.elements += math.prod(result or ())
            return call
        self.draw.flops *= 3
        upstream = None if result is None else self.tensor("the result's gradient", result, None)
        wanted = [n for n, spec in enumerate(call.specs) if any(spec is each for each in self._wanted)]
        if len(wanted) > 1:
            subsets = {"every input": wanted, "only the first input": wanted[:1], "all but the first input": wanted[1:]}
            wanted = subsets[self.draw.seldom("what needs a gradient", *subsets)]
        return Call(call.name, call.args, call.kwargs, call.settings, Backward(tuple(wanted), upstream))

    def _settings(self, libraries: dict[str, Setting]) -> tuple[Setting, ...]:
        modes: dict[str, Setting] = {"deterministic": "deterministic"}
        if not self.target.backward:
            modes["inference_mode"] = "inference_mode"
        chosen = [modes.get(self.draw.seldom("the mode", "the default", *modes))]
        if libraries and self.target.has_libraries:
            chosen.append(libraries.get(self.draw.seldom("the library setting", "the default", *libraries)))
        return tuple(setting for setting in chosen if setting)


Generator = Callable[[Builder], Call]
_OF_VECTORS = (CONTIGUOUS, "stepped", "expanded", _OFFSET)
_LAYOUTS_BY_RANK = (
    (CONTIGUOUS, _OFFSET),
    _OF_VECTORS,
    (*_OF_VECTORS, "transposed", "transposed", "a slice of longer rows"),
    (CONTIGUOUS, *STRIDED, "channels-last", _OFFSET),
)
"""What models do most is there twice."""


def _strides(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    order = list(range(len(shape)))
    if layout == "channels-last":
        order.append(order.pop(1))
    elif layout == "transposed":
        order[-2:] = order[-1], order[-2]
    elif layout == "permuted":  # as attention's heads and tokens are
        order[-3:-1] = order[-2], order[-3]
    elif layout == "expanded":
        del order[0]
    strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1) + (layout == "a slice of longer rows" and axis == order[-1])
    return tuple(strides)


def _argument(value: Any) -> Argument:
    if isinstance(value, bool | float):
        return Scalar(repr(value))
    return Items(tuple(map(_argument, value))) if isinstance(value, list | tuple) else value
