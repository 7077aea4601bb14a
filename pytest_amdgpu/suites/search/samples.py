"""The worker's part of the search: describes OpInfo's samples of an op as calls, for the parent to vary."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.numerics.call import Argument, Call, Items, TensorSpec
from pytest_amdgpu.numerics.tracing import PlainDispatchMode
from pytest_amdgpu.process.steps import Step
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.entries import entries
from pytest_amdgpu.suites.ops.execution import CPU, call, place

_MOST_SAMPLES = 60
_MUST_NOT_VARY = (
    traits.needs_structured_input,
    traits.trusts_its_shapes,
    traits.counts_with_its_values,
    traits.reads_storage,
    traits.casts_to_integer,
    traits.multiplies_along,
    lambda name: name.startswith("mvlgamma"),  # it is defined only above a bound that another argument sets
)
"""With other values or sizes these have no one right answer, or read outside their tensors."""


def plan_samples(name: str, dtype: str) -> Iterator[Step]:
    """Yields the step that describes an op's samples in one dtype."""
    yield Step(partial(_described, name, dtype), advisory=True)


def _described(name: str, dtype: str) -> Outcome:
    entry, recorder = entries().get(name), _Recorder(dtype)
    if entry is None or dtype not in entry.dtypes:
        return Outcome(status=None, detail=f"This torch lacks the op in {dtype} on the CPU.")
    if entry.has_narrow_contract or any(trait(name) for trait in _MUST_NOT_VARY):
        return Outcome(status=None, detail="The op takes only special values or sizes, so its samples are not varied.")
    with suppress(Exception):  # the ops suite reports samples that can't be made
        for sample in entry.samples(getattr(torch, dtype), False, _MOST_SAMPLES):
            # In inference mode a dispatch mode sees an op before it is split into others.
            with suppress(Exception), torch.inference_mode():
                placed = place(sample, CPU)
                with recorder:
                    call(entry, sample, placed)
    detail = "" if recorder.calls else "Its samples compute nothing that could be varied."
    calls = [msgspec.json.encode(each).decode() for each in recorder.calls]
    return Outcome(status=None, detail=detail, notes=calls, metrics={"cases": len(calls)})


class _Recorder(PlainDispatchMode):
    """Notes the calls that compute with the dtype, each tensor with the range of its values."""

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self._dtype = dtype
        self.calls: dict[Call, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(sorted((kwargs or {}).items()))
        found, tensors = Call.of(func, args, kwargs, cpu_is_device=True), tensors_in([args, kwargs])
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        has_data = any(spec.dtype == self._dtype and spec.span for spec in found.specs)
        if has_data and len(found.specs) == len(tensors) and not (func.is_view or is_random):
            ranged = partial(_with_ranges, iter(tensors))
            named = [*map(ranged, found.args)], [(key, ranged(value)) for key, value in found.kwargs]
            self.calls[Call(found.name, tuple(named[0]), tuple(named[1]))] = None
        return func(*args, **kwargs)


def _with_ranges(tensors: Iterator[torch.Tensor], argument: Argument) -> Argument:
    if isinstance(argument, Items):
        return Items(tuple(_with_ranges(tensors, item) for item in argument.items))
    if not isinstance(argument, TensorSpec):
        return argument
    tensor = next(tensors)
    if tensor.is_complex() or not tensor.numel():
        return argument
    low, high = tensor.double().nan_to_num(0, 0, 0).clamp(-1e4, 1e4).aminmax()
    return replace(argument, between=(float(low), float(high)))
