"""Chooses the corpus from all that was recorded: one call for each group of near-duplicates, the most used first."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from pytest_amdgpu.numerics.call import Argument, Call, Items, Scalar, TensorSpec
from pytest_amdgpu.suites.calls.corpus import CorpusCall

_TUNED_BY_SIZE = re.compile(r"convolution|mm$|attention")
"""Libraries choose these ops' kernels by each size and argument, so fewer of their calls count as alike."""
_VECTOR = 8
"""Kernels load so many half-precision elements at once, where the size is a multiple of it."""


def users_of(recorded: Mapping[str, Sequence[Call]]) -> dict[Call, list[str]]:
    """From each model's calls to each call's models."""
    users: dict[Call, list[str]] = defaultdict(list)
    for model, calls in recorded.items():
        for call in dict.fromkeys(calls):
            users[call].append(model)
    return dict(users)


def select(users: Mapping[Call, Sequence[str]]) -> list[CorpusCall]:
    """Of a group, the call that most models make is kept. It names only the models that make that very call."""
    groups: dict[Hashable, list[Call]] = defaultdict(list)
    for call in users:
        groups[likeness(call)].append(call)
    ordered = sorted(groups.values(), key=lambda group: -len({model for call in group for model in users[call]}))
    kept = [max(group, key=lambda call: len(users[call])) for group in ordered]
    return [CorpusCall(call, tuple(users[call])) for call in kept]


def likeness(call: Call) -> Hashable:
    """What near-duplicates have in common: op, dtypes, layouts, options, and roughly their sizes."""
    is_tuned = bool(_TUNED_BY_SIZE.search(call.path[1]))

    def rough(argument: Argument) -> Hashable:
        match argument:
            case TensorSpec(dtype, shape, strides, offset, on_host):
                order = tuple(sorted((d for d, size in enumerate(shape) if size > 1), key=lambda d: -strides[d]))
                layout = dtype, on_host, order, 0 in strides, offset % _VECTOR == 0
                if is_tuned:
                    return layout, tuple((size.bit_length() // 2, size % _VECTOR == 0) for size in shape)
                return layout, len(shape), argument.span.bit_length() // 6, shape and shape[-1] % _VECTOR == 0
            case Items(items):
                parts = tuple(map(rough, items))
                return frozenset(parts) if items and isinstance(items[0], TensorSpec) else parts
            case Scalar(text):
                return text if text in ("True", "False", "0.0", "1.0", "inf", "-inf") else float
            case int():
                return min(argument, 17 if is_tuned else 4)
        return argument

    return call.name, rough(Items(call.args)), *((k, rough(v)) for k, v in call.kwargs), bool(call.backward)
