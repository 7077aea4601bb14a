"""Lets a batch that holds iterators be run several times."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_amdgpu.base.trees import leaves, map_leaves, map_tensors
from pytest_amdgpu.checks.duplication import UnfitModel


class Replay:
    """Gives each run the same items. It reads only as far as the model does, so the iterator may be endless."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._start = itertools.tee(items, 1)[0]

    def __call__(self) -> Iterator[Any]:
        return copy.copy(self._start)


def replayable(batch: Any) -> Any:
    """Wraps a batch's iterators so that each run gets the same values from them."""
    return map_leaves(lambda part: Replay(part) if isinstance(part, Iterator) else part, batch)


def has_iterators(batch: Any) -> bool:
    """Whether any part of a batch is an iterator, wrapped or not."""
    return any(isinstance(part, Replay | Iterator) for part in leaves(batch))


def placed(batch: Any, place: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Applies `place` to each tensor of a batch, including those that its wrapped iterators give."""

    def place_part(part: Any) -> Any:
        if isinstance(part, Replay):
            return (map_tensors(place, item) for item in part())
        if isinstance(part, Iterator):
            raise UnfitModel(
                f"the batch has a {type(part).__name__}, which gives each value once, but this check runs the model "
                "several times. Give a list, or one batch: `next(batches)`."
            )
        return map_tensors(place, part)

    return map_leaves(place_part, batch)
