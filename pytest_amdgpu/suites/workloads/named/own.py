"""MODULE:FUNCTION, which returns a model, or a model and a batch."""

import contextlib
import copy
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.suites.workloads.named.example import Example, Underivable, noise, pictures, tokens
from pytest_amdgpu.suites.workloads.named.names import NamedModel

_SIDES = (32, 28, 64, 224)


def from_function(named: NamedModel) -> Example:
    """Imports and calls the user's function, and returns its model with a batch."""
    sys.path.insert(0, os.getcwd())  # as `python -m` would
    path = Path(named.source.removesuffix(".py"))
    if path.is_absolute() or ".." in path.parts:
        sys.path.insert(0, str(path.parent))
        path = Path(path.name)
    module = ".".join(path.parts)
    try:
        build = pkgutil.resolve_name(f"{module}:{named.name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(
            f"it does not load ({error}). Run this in the folder that holds {module}, or name a source: hf, timm or "
            "torchvision."
        ) from None
    built = build if isinstance(build, nn.Module) else build()
    model, batch = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if not isinstance(model, nn.Module):
        raise SetupError(f"it has to return a torch.nn.Module, or one and a batch, and not a {type(model).__name__}.")
    batch = getattr(model, "example_input_array", None) if batch is None else batch
    if batch is None:
        guess = _guess(model)
        return Example(model, [guess], notes=[f"Its input, of shape {list(guess.shape)}, is guessed from its layers."])
    return Example(model, (), dict(batch)) if isinstance(batch, Mapping) else Example(model, _spread(batch))


def _spread(batch: Any) -> tuple[Any, ...]:
    return batch if isinstance(batch, tuple) else (batch,)


def _guess(model: nn.Module) -> Tensor:
    trial = copy.deepcopy(model).eval()
    for candidate in _candidates(next((layer for layer in trial.modules() if layer._parameters), None)):
        with contextlib.suppress(Exception), torch.no_grad():
            trial(candidate)
            return candidate
    raise Underivable("its input can't be derived from its first layer.")


def _candidates(layer: nn.Module | None) -> Iterator[Tensor]:
    if isinstance(layer, nn.Embedding):
        yield tokens(layer.num_embeddings)
    elif isinstance(layer, nn.Linear):
        yield from (noise(layer.in_features), noise(16, layer.in_features))
    elif isinstance(layer, nn.RNNBase):
        yield noise(16, layer.input_size)
    elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        yield from (pictures(layer.in_channels, *[side] * len(layer.kernel_size)) for side in _SIDES)
