"""Plants faults of every kind in randomly drawn kernels of the simulated device, and runs the ops suite on them."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from benchmarks import in_process
from pytest_amdgpu.backends.sim import kernels, open_device
from pytest_amdgpu.backends.sim.call import Call, tensors_in
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.entries import entries

# Every case goes through these, so a fault in one would be found without any effort.
_PLUMBING = {"copy", "empty", "empty_strided", "resize", "set", "fill", "zero", "_local_scalar_dense"}


@dataclass(frozen=True)
class Use:
    """A kernel, as the samples of one cell call it."""

    op: str
    backward: bool
    kernel: str
    call: Call
    results: list[torch.Tensor]

    @property
    def category(self) -> str:
        return catalogue()[self.op].category

    @property
    def is_own(self) -> bool:
        """The op is the kernel's own front, so any input that the op takes reaches the kernel."""
        stem = self.kernel.strip("_").removeprefix("native_")
        is_convolution = stem == "convolution" and self.category == "convolution"
        return is_convolution or stem in (*self.op.split("."), self.op.replace(".", "_"))

    @property
    def rank(self) -> int:
        return max((tensor.dim() for tensor in self.call.inputs), default=0)

    @property
    def gives_floats(self) -> bool:
        return any(tensor.is_floating_point() and bool(tensor.any()) for tensor in self.results)

    def has_overload(self, test: Callable[[Any], bool], suffix: str = "") -> bool:
        packet = getattr(torch.ops.aten, self.kernel + suffix, None)
        return packet is not None and any(test(getattr(packet, name)._schema) for name in packet.overloads())


@dataclass(frozen=True)
class Kind:
    fault: str
    """With {} for the kernel."""
    can_occur: Callable[[Use], object]
    """Whether a user could meet the fault there. This must not depend on what the suite's cases are."""
    dtype: str = "float32"
    backward: bool = False


def _own(*categories: str) -> Callable[[Use], bool]:
    return lambda use: use.is_own and use.rank > 0 and (not categories or use.category in categories)


def _floats(*categories: str) -> Callable[[Use], bool]:
    return lambda use: _own(*categories)(use) and use.gives_floats


def _in_place(use: Use) -> bool:
    """Some in-place forms only call the out= kernel, so they have no kernel of their own to break."""

    def has_kernel(schema: Any) -> bool:
        return bool(torch_private.has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."), "CPU"))

    return _own()(use) and use.has_overload(has_kernel, "_")


def _with_out(use: Use) -> bool:
    return _own()(use) and entries()[use.op].supports_out


def optional_argument(use: Use) -> str:
    names = ("alpha", "beta", "value", "reduction", "keepdim", "descending", "largest", "diagonal", "correction")
    more = ("approximate", "ceil_mode", "padding", "dilation", "negative_slope", "eps", "right", "count_include_pad")
    found = [a.name for a in use.call.op._schema.arguments if a.name in names + more and a.has_default_value()]
    return found[0] if found and use.is_own else ""


_HEAVY = ("reduction", "matmul", "convolution", "normalisation")
_PLAIN = ("elementwise", "movement", "reduction", "indexing", "sorting")
KINDS = {
    "0.05% in float32": Kind("scale=1.0005@{}", _floats("elementwise")),
    "2% in float16": Kind("scale=1.02@{}", _floats("elementwise"), "float16"),
    "1% in any op": Kind("scale=1.01@{}", lambda use: _floats()(use) and use.category != "random"),
    "half precision inside": Kind("in_16_bits@{}", _floats("elementwise", *_HEAVY)),
    "float64 in float32": Kind("in_32_bits@{}", _floats("elementwise", *_HEAVY), "float64"),
    "transposed": Kind("misread@{} if transposed", lambda use: _own()(use) and use.rank > 1),
    "stepped": Kind("misread@{} if stepped", _own()),
    "offset": Kind("spoil@{} if offset", _own()),
    "expanded": Kind("spoil@{} if expanded", _own(*_PLAIN, *_HEAVY)),
    "channels-last": Kind("spoil@{} if channels_last", _own("elementwise", "reduction", "normalisation")),
    "in-place": Kind("spoil_last@{} if inplace", _in_place),
    "out=": Kind("spoil_last@{} if out", _with_out),
    "into a view": Kind("spoil@{} if into_view", _with_out),
    "overrun": Kind("overrun@{}", _in_place),
    "changes its input": Kind("clobber_input@{}", _own()),
    "running statistics": Kind("skip_update@{}", lambda use: "batch_norm" in use.kernel),
    "mixed dtypes": Kind(
        "wrong_dtype@{} if mixed", lambda use: entries()[use.op].group == "BinaryUfuncInfo" and _floats()(use)
    ),
    "beyond 32 bits": Kind(
        "in_32_bits@{}", lambda use: _own(*_PLAIN)(use) and use.results[0].dtype == torch.int64, "int64"
    ),
    "integers moved wrongly": Kind("zeros@{}", _own("movement", "indexing"), "int64"),
    "NaN": Kind("spoil@{} if nan", _own(*_PLAIN, "pooling", "matmul")),
    "NaN swallowed": Kind("swallow_nan@{}", _floats("elementwise", "reduction", "movement")),
    "infinity": Kind("spoil@{} if inf", _own(*_PLAIN)),
    "tiny": Kind("spoil@{} if tiny", _own("elementwise", *_HEAVY)),
    "far from zero": Kind("spoil@{} if far", _own("elementwise", *_HEAVY)),
    "all false": Kind("spoil@{} if all_false", _own(*_PLAIN), "bool"),
    "empty": Kind("raise@{} if empty", _own(*_PLAIN, "matmul")),
    "0-d": Kind("wrong_shape@{} if scalar", _own("elementwise", "reduction")),
    "high rank": Kind("raise@{} if rank=5", _own("elementwise", "reduction", "sorting")),
    "past 64": Kind("spoil_last@{} if length=64", _own(*_PLAIN, *_HEAVY, "pooling")),
    "past 2^16": Kind("spoil_last@{} if length=65536", _own("elementwise", *_HEAVY)),
    "past 2^19": Kind("spoil_last@{} if length=524288", _own(*_HEAVY)),
    "ignored argument": Kind("ignore={argument}@{}", optional_argument),
    "gradient": Kind("scale=1.01@{}", lambda use: "backward" in use.kernel and use.gives_floats, backward=True),
    "gradient past 32": Kind("spoil_last@{} if length=32", lambda use: "backward" in use.kernel, backward=True),
    "inference_mode": Kind("raise@{} if inference", _own()),
    "distribution": Kind("scale=1.2@{}", lambda use: use.category == "random" and use.is_own and use.gives_floats),
    "same numbers": Kind(
        "fixed_seed@{}", lambda use: torch.Tag.nondeterministic_seeded in use.call.op.tags and use.category == "random"
    ),
    "ignores the seed": Kind(
        "unseeded@{}", lambda use: torch.Tag.nondeterministic_seeded in use.call.op.tags and use.category == "random"
    ),
}


@cache
def uses(op: str, dtype: str, backward: bool) -> list[Use]:
    """The kernels that an op's own samples reach."""
    found: dict[str, Use] = {}

    def record(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], run: kernels.Run) -> Any:
        result = run(args, kwargs)
        kernel = func._opname.removesuffix("_")
        if kernel not in _PLUMBING and (results := tensors_in(result)) and results[0].numel():
            use = Use(op, backward, kernel, Call(func, list(args), kwargs, run), results)
            if kernel not in found or use.rank > found[kernel].rank:
                found[kernel] = use
        return result

    kernels.hooks.append(record)
    try:
        list(in_process.outcomes(OpCell(op, dtype, backward, ("opinfo", "models"), depth="quick")))
    finally:
        kernels.hooks.remove(record)
    return list(found.values())


def draw(kind: Kind, generator: random.Random, among: Sequence[str] = ()) -> Iterator[Use]:
    names = [name for name in among or entries() if name in catalogue() and not re.search("empty|sparse", name)]
    generator.shuffle(names)
    seen = set()
    for name in names:
        for use in filter(kind.can_occur, uses(name, kind.dtype, kind.backward)):
            if use.kernel not in seen:
                seen.add(use.kernel)
                yield use


def is_found(fault: str, kind: Kind, use: Use) -> bool:
    """Runs the cells of the op, its variants and its namesakes: a small part of what a whole run would try."""
    stem = re.sub(r"^_|native_|2d_backward.*|_backward.*", "", use.kernel)
    names = [use.op, *(name for name in entries() if stem in name.split(".") and name != use.op)]
    open_device(fault)
    try:
        return any(in_process.first_failure(OpCell(name, kind.dtype, kind.backward)) for name in names)
    finally:
        open_device("")


def trials(generator: random.Random, per_kind: int) -> Iterator[tuple[str, str, bool]]:
    """Each is a kind, a fault, and whether it was found."""
    for name, kind in KINDS.items():
        for _, use in zip(range(per_kind), draw(kind, generator), strict=False):
            fault = kind.fault.format(use.kernel, argument=optional_argument(use))
            yield name, f"{fault}, in {use.op}", is_found(fault, kind, use)
