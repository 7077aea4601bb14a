"""Generates calls around a known one, of a real model or from OpInfo: with other sizes, layouts, values and settings.

Sizes that are equal in the known call stay equal. The CPU refuses the variations that break any other constraint.
"""

import math
import re
from collections import Counter
from typing import Any

from msgspec.structs import replace

from pytest_amdgpu.numerics.call import Argument, Call, Items, Scalar, TensorSpec
from pytest_amdgpu.suites.calls.cost import cost_of
from pytest_amdgpu.suites.search.building import CONVOLUTION_SETTINGS, PRODUCT_SETTINGS, Builder

_MULTIPLIES = re.compile(r"conv|mm$|mv$|linear$|matmul|attention")
_ADDS = re.compile(r"conv|mm$|mv$|linear$|matmul|cumsum|_add|index_put")
_GROWS_FAST = re.compile(r"kron|combinations|cartesian|meshgrid|block_diag|repeat|tile|vander|einsum|tensordot|inner")
"""Their results may be as large as the product of all their inputs."""
_LONGEST, _LONGEST_ELEMENTWISE = 1100, 2**22
_MOST_ELEMENTS_OF_A_SAMPLE = 2**15
"""Nothing is known about how an op's cost grows, and some grow with the square."""


def around(known: Call, is_elementwise: bool, has_known_cost: bool, new: Builder) -> Call:
    """A variation of `known`, in the cell's dtype."""
    op, specs = known.path[1], known.specs
    most = _LONGEST_ELEMENTWISE if is_elementwise else 12 if _GROWS_FAST.search(op) else _LONGEST
    resized = {0: 0, 1: 1}
    for number, spec in enumerate(specs, 1):
        for axis, size in enumerate(spec.shape):
            if size not in resized and "conv" in op and number == 2 and axis > 1:
                resized[size] = size  # the filter, which the padding was chosen for
            elif size not in resized:
                name = f"the length of axis {axis} of tensor {number}"
                resized[size] = new.draw.size(name, min(size, 5), most=max(most, size), near=size)
    new.adds_in_its_dtype = bool(_ADDS.search(op))
    tensors: list[TensorSpec] = []

    def varied(argument: Argument, in_a_list: bool = False) -> Any:
        if isinstance(argument, Items):
            return [varied(item, True) for item in argument.items]
        if isinstance(argument, TensorSpec) and not argument.on_host:
            name, shape = f"tensor {len(tensors) + 1}", [resized[size] for size in argument.shape]
            if re.search("(batch|instance)_norm", op) and len(tensors) > 2:  # running statistics, which it writes to
                tensors.append(replace(argument, shape=tuple(shape), strides=(1,) * len(shape), offset=0))
            elif argument.dtype != new.target.dtype:
                tensors.append(new.tensor(name, shape, argument.between, argument.dtype))
            elif tensors and not is_elementwise:  # it may be an index, a variance or a probability
                tensors.append(new.weight(name, shape, argument.between))
            else:
                tensors.append(new.data(name, shape, argument.between))
            return tensors[-1]
        if "upsample" in op and isinstance(argument, Scalar) and not in_a_list and type(argument.value) is float:
            return None  # a factor that the output's size was computed from, and no longer agrees with
        # A small number is more likely an axis or a stride than a size.
        is_a_size = isinstance(argument, int) and argument > (3 if in_a_list else 8)
        return resized.get(argument, argument) if is_a_size else argument  # type: ignore[arg-type]

    args, kwargs = [varied(each) for each in known.args], {key: varied(value) for key, value in known.kwargs}
    libraries = CONVOLUTION_SETTINGS if "conv" in op else PRODUCT_SETTINGS if _MULTIPLIES.search(op) else None
    call = new.call(known.name, *args, libraries=libraries, **kwargs)
    new.draw.elements, new.draw.flops = cost_of(call)
    if not (is_elementwise or has_known_cost) and _all_pairs(tensors) > _MOST_ELEMENTS_OF_A_SAMPLE:
        new.draw.elements = max(new.draw.elements, _all_pairs(tensors)) * 2**12  # so that it is made smaller
    return call


def _all_pairs(tensors: list[TensorSpec]) -> int:
    """The number of elements if the tensors' axes are matched by length and broadcast, as in `outer` or `cdist`."""
    lengths: Counter[int] = Counter()
    for spec in tensors:
        lengths |= Counter(spec.shape)
    return math.prod(lengths.elements())
