"""A workload: its model, its data, its loss and its optimizer."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytest_amdgpu.suites.workloads import datasets
from pytest_amdgpu.suites.workloads.batches import Batch, Data, patterned_images, real_images
from pytest_amdgpu.suites.workloads.table import WORKLOADS

Optimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


class Unavailable(Exception):
    """A workload can't be made as it was asked for, as when a package is missing. No device is to blame."""


def _classification_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Workload:
    """All that the suites need to run and train one model."""

    make_model: Callable[[], nn.Module]
    data: Data
    batch_size: int
    optimizer: Optimizer | None = None
    loss: Callable[[Any, Tensor], Tensor] = _classification_loss
    infer: Callable[[nn.Module, Tensor], Any] = lambda model, inputs: model(inputs)
    notes: list[str] = field(default_factory=list)
    converted: Callable[[nn.Module, torch.dtype], nn.Module] = lambda model, dtype: model.to(dtype)
    has_fixed_shapes: bool = False
    """It has one batch, whatever size is asked for."""
    resized: "Callable[[int, bool], Workload] | None" = None
    """For such a one, makes a twin with another batch size, for training or not. It may raise Unavailable."""

    def model(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self.make_model()

    def batch(self, number: int = 0, *, size: int | None = None, shrink: int = 0) -> Batch:
        return self.data(max((size or self.batch_size) - shrink, 1), shrink, torch.Generator().manual_seed(number))


@dataclass(frozen=True)
class Request:
    """What a definition is asked for."""

    name: str
    small: bool
    data_folder: str | None = None
    notes: list[str] = field(default_factory=list)

    def size(self, usual: int, shrunk: int) -> int:
        return shrunk if self.small else usual

    def images(self, dataset: str, channels: int, side: int) -> Data:
        real = datasets.load(Path(self.data_folder), dataset) if self.data_folder else None
        if real:
            self.notes.append(f"Real {dataset} data.")
            return partial(real_images, real)
        if self.data_folder:
            self.notes.append(f"Synthetic data, since --amd-data holds no {dataset}.")
        return partial(patterned_images, channels, side)

    def gentle_sgd(self) -> Optimizer:
        """At full size, some models diverge at the usual rate."""
        return partial(torch.optim.SGD, lr=0.05 if self.small else 0.005, momentum=0.9)

    def adamw(self) -> Optimizer:
        return partial(torch.optim.AdamW, lr=3e-3 if self.small else 5e-4)


def workload(name: str, small: bool, data_folder: str | None = None) -> Workload:
    """Builds a curated workload by its name. `small` shrinks it for the quick depth."""
    request = Request(name, small, data_folder)
    if small:
        request.notes.append("Quick depth: the model and its inputs are shrunk, so the figures are not comparable.")
    definition = importlib.import_module(f"pytest_amdgpu.suites.workloads.definitions.{WORKLOADS[name].module}")
    defined: Workload = definition.define(request)
    return replace(defined, notes=request.notes)
