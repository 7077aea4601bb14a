"""The `models` family: ops that models need and that OpInfo does not reach, with their samples."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from pytest_amdgpu.ops import model_ops
from pytest_amdgpu.ops.case import DEVICE, Case, Operand
from pytest_amdgpu.ops.entry import Entry
from pytest_amdgpu.ops.operands import Maker

Samples = Callable[[Maker], Iterator[Case]]

_FLOATS = ("float32", "float16", "bfloat16", "float64")
_FULL_PRECISION = ("float32", "float64")
_LIST_SHAPES = (((3, 4), (5,), ()), ((70_000,), (33, 7)), ((2,),) * 130)
"""Like a model's parameters: mixed ranks, one longer than a kernel's chunk, more than fit one launch."""


def entries() -> Iterator[Entry]:
    yield _entry("native_dropout", torch.native_dropout, _native_dropout, differentiable=True)
    yield _entry("randperm", torch.randperm, _randperm, ("int64", "float32"))
    for kind in ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell"):
        yield _entry(f"nn.{kind}", model_ops.recurrent_layer, partial(_recurrent, kind), differentiable=True)
    for variant, kernel in (("flash", "FLASH_ATTENTION"), ("efficient", "EFFICIENT_ATTENTION"), ("math", "MATH")):
        name = f"nn.functional.scaled_dot_product_attention.{variant}"
        dtypes = ("float16", "bfloat16") if variant == "flash" else _FLOATS[:3]
        yield _entry(name, model_ops.attention_with, partial(_attention, kernel), dtypes, differentiable=True)
    for name, seconds in _FOREACH.items():
        yield _entry(f"_foreach_{name}", getattr(torch, f"_foreach_{name}"), partial(_foreach, seconds))
    for kernel in ("_fused_adam_", "_fused_adamw_"):
        yield _entry(kernel, model_ops.fused_adam, partial(_fused_adam, kernel))
    yield _entry("_fused_sgd_", torch._fused_sgd_, _fused_sgd, _FULL_PRECISION)
    yield _entry("_amp_foreach_non_finite_check_and_unscale_", model_ops.unscale, _unscale, ("float32", "float16"))
    yield _entry("_amp_update_scale_", torch._amp_update_scale_, _update_scale, ("float32",))
    try:
        from torchvision import ops
    except Exception:  # a torchvision for another torch raises RuntimeError
        return
    yield _entry("torchvision.ops.nms", ops.nms, _nms, _FULL_PRECISION)
    yield _entry("torchvision.ops.roi_align", ops.roi_align, _roi_align, _FULL_PRECISION, differentiable=True)
    yield _entry("torchvision.ops.deform_conv2d", ops.deform_conv2d, _deform_conv, _FULL_PRECISION, differentiable=True)


def _entry(
    name: str, function: Any, samples: Samples, dtypes: tuple[str, ...] = _FLOATS, differentiable: bool = False
) -> Entry:
    def make(dtype: torch.dtype, backward: bool, limit: int | None) -> list[Case]:
        return list(itertools.islice(samples(Maker(dtype, backward)), limit))

    is_torch = getattr(torch, name, None) is function
    inplace = getattr(torch, f"{name}_", None) if is_torch else None
    backward = dtypes if differentiable else ()
    return Entry(name, function, make, dtypes, backward, inplace, public_name=name * is_torch, source="models")


def _native_dropout(new: Maker) -> Iterator[Case]:
    for shape, p, train in (((64, 65), 0.1, True), ((4, 8, 33), 0.75, True), ((5, 5), 0.5, False), ((5,), 1.0, True)):
        yield new.case(new(shape), p, train)


def _randperm(new: Maker) -> Iterator[Case]:
    for length in (0, 1, 7, 1000):
        yield new.case(length, dtype=new.dtype, device=DEVICE)


def _recurrent(kind: str, new: Maker) -> Iterator[Case]:
    variants: dict[int, dict[str, Any]] = {5: {}, 33: {"bias": False}}
    if "Cell" not in kind:
        variants[6] = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    for width, options in variants.items():
        layer = getattr(torch.nn, kind)(4, width, device="meta", **options)
        weights = [new(tuple(weight.shape), -0.5, 0.5) for weight in layer.parameters()]
        yield new.case(new((3, 4) if "Cell" in kind else (5, 3, 4), -1, 1), weights, kind, **options)


def _attention(kernel: str, new: Maker) -> Iterator[Case]:
    for batch, heads, queries, keys, width in ((2, 2, 9, 9, 16), (1, 4, 62, 62, 128), (2, 2, 1, 70, 64)):
        operands = [new((batch, heads, length, width), -1, 1) for length in (queries, keys, keys)]
        yield new.case(*operands, kernel=kernel)
        if queries == keys:
            yield new.case(*operands, is_causal=True, scale=0.2, kernel=kernel)
        if kernel != "FLASH_ATTENTION":  # it takes no mask
            yield from (new.case(*operands, mask, kernel=kernel) for mask in new.masks(batch, heads, queries, keys))


_FOREACH: dict[str, tuple[tuple[Any, ...], ...]] = {
    **dict.fromkeys(("sqrt", "neg", "abs", "reciprocal", "sign", "zero_"), ((),)),
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum"), (("tensors",), (1.5,), ("scalars",))),
    **dict.fromkeys(("addcmul", "addcdiv"), (("tensors", "tensors", -0.5), ("tensors", "tensors", "scalars"))),
    "lerp": (("tensors", 0.125), ("tensors", "tensors")),
    "pow": ((2.0,), ("scalars",)),
    "norm": ((2,), (math.inf,)),
    "copy_": (("tensors",),),
}
"""The arguments after the first list of tensors, for the foreach ops of torch.optim and of gradient clipping."""


def _foreach(variants: tuple[tuple[Any, ...], ...], new: Maker) -> Iterator[Case]:
    def argument(kind: Any, shapes: tuple[tuple[int, ...], ...]) -> Any:
        if kind == "scalars":
            return [0.5 + number % 4 / 2 for number in range(len(shapes))]
        return [new(shape, 0.25, 2) for shape in shapes] if kind == "tensors" else kind

    for shapes in _LIST_SHAPES:
        for rest in variants if shapes is _LIST_SHAPES[0] else variants[:1]:
            yield new.case(*(argument(kind, shapes) for kind in ("tensors", *rest)))


def _fused_adam(kernel: str, new: Maker) -> Iterator[Case]:
    for shapes, special in zip(_LIST_SHAPES[:2], (True, False), strict=True):
        states = [[new(shape, low, 1) for shape in shapes] for low in (-1, -1, -1, 0.25, 0.25)[: 4 + special]]
        steps = [Operand(torch.tensor(3)) for _ in shapes]
        options = {"lr": 0.25, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.5, "eps": 1e-8}
        yield new.case(states, steps, kernel=kernel, amsgrad=special, maximize=special, **options)


def _fused_sgd(new: Maker) -> Iterator[Case]:
    for shapes, special in zip(_LIST_SHAPES[:2], (True, False), strict=True):
        states = [[new(shape, -1, 1) for shape in shapes] for _ in range(3)]
        options = {"weight_decay": 0.5, "momentum": 0.9, "lr": 0.25, "dampening": 0.0, "is_first_step": False}
        yield new.case(*states, nesterov=special, maximize=special, **options)


def _unscale(new: Maker) -> Iterator[Case]:
    for last in (1.0, math.inf, math.nan):
        grads = [new((3, 4)), new((70_000,)), Operand(torch.tensor([2.0, last], dtype=new.dtype))]
        yield new.case(grads, Operand(torch.zeros(1)), Operand(torch.tensor([0.25])))


def _update_scale(new: Maker) -> Iterator[Case]:
    for good_steps, found_inf in ((0, 0.0), (2, 0.0), (1, 1.0)):
        state = torch.tensor([1024.0]), torch.tensor([good_steps], dtype=torch.int32), torch.tensor([found_inf])
        yield new.case(*map(Operand, state), 2.0, 0.5, 3)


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
