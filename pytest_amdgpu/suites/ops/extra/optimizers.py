"""The foreach and fused kernels of optimizers, and those of GradScaler."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.samples import FULL_PRECISION, Maker, sampled_entry

Tensors = list[torch.Tensor]
_LIST_SHAPES = (((3, 4), (5,), ()), ((70_000,), (33, 7)), ((2,),) * 130)
"""Like a model's parameters: mixed ranks, one longer than a kernel's chunk, more than fit one launch."""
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


def entries() -> Iterator[Entry]:
    for name, seconds in _FOREACH.items():
        yield sampled_entry(f"_foreach_{name}", getattr(torch, f"_foreach_{name}"), partial(_foreach, seconds))
    for kernel in ("_fused_adam_", "_fused_adamw_"):
        yield sampled_entry(kernel, fused_adam, partial(_fused_adam, kernel))
    yield sampled_entry("_fused_sgd_", torch._fused_sgd_, _fused_sgd, FULL_PRECISION)
    yield sampled_entry("_amp_foreach_non_finite_check_and_unscale_", unscale, _unscale, ("float32", "float16"))
    yield sampled_entry("_amp_update_scale_", torch._amp_update_scale_, _update_scale, ("float32",))


def fused_adam(states: list[Tensors], steps: Tensors, *, kernel: str, **options: Any) -> None:
    """`states` holds the parameters, gradients, both averages and, for AMSGrad, the maxima."""
    maxima = states[4] if options["amsgrad"] else []
    getattr(torch, kernel)(*states[:4], maxima, [step.float() for step in steps], **options)


def unscale(grads: Tensors, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> torch.Tensor:
    found_inf = found_inf.float().clone()  # the kernel wants float32, whatever the gradients are
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, inverse_scale.float())
    return found_inf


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
        lows = (-1, -1, -1, 0.25, 0.25) if special else (-1, -1, -1, 0.25)
        states = [[new(shape, low, 1) for shape in shapes] for low in lows]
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
