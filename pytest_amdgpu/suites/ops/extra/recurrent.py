"""Recurrent layers and cells."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.samples import Maker, sampled_entry

Tensors = list[torch.Tensor]


def entries() -> Iterator[Entry]:
    for kind in ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell"):
        yield sampled_entry(f"nn.{kind}", recurrent_layer, partial(_recurrent, kind), differentiable=True)


def recurrent_layer(x: torch.Tensor, weights: Tensors, kind: str, **options: Any) -> Any:
    training = options.pop("training", True)
    layer = getattr(torch.nn, kind)(x.shape[-1], weights[1].shape[1], device="meta", **options).train(training)
    named = dict(zip(dict(layer.named_parameters()), weights, strict=True))
    # A layer makes its own weights, so no kernel checks their shapes, and a library would read past their end.
    if any(named[name].shape != own.shape for name, own in layer.named_parameters()):
        raise ValueError("the weights do not fit the layer")
    return torch.func.functional_call(layer, named, (x,))


def _recurrent(kind: str, new: Maker) -> Iterator[Case]:
    variants: dict[int, dict[str, Any]] = {5: {}, 33: {"bias": False}}
    if "Cell" not in kind:
        variants[6] = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    for width, options in variants.items():
        layer = getattr(torch.nn, kind)(4, width, device="meta", **options)
        weights = [new(tuple(weight.shape), -0.5, 0.5) for weight in layer.parameters()]
        yield new.case(new((3, 4) if "Cell" in kind else (5, 3, 4), -1, 1), weights, kind, **options)
