"""Whether a step leaks, and where the tensors that pile up were made."""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.checks.callers import user_line
from pytest_amdgpu.checks.leaks import WINDOWS, measure_growth, tensor_kind
from pytest_amdgpu.matrix.outcomes import Outcome

_MOST_TRACED_STEPS = 40


def check_growth(backend: Backend, step: Callable[[], object], warmup: int, steps: int) -> Outcome:
    if warmup < 0 or steps < WINDOWS:
        raise ValueError(f"warmup has to be 0 or more, and steps {WINDOWS} or more; they are {warmup} and {steps}.")
    with _older_objects_hidden():
        growth = measure_growth(backend, step, warmup, steps)
    outcome = Outcome(status="pass", metrics={"growth_per_step": growth.growth_per_step})
    if growth.leaking:
        origins = _origins(step, min(steps, _MOST_TRACED_STEPS))
        if origins:
            growth.new_tensors.clear()
        outcome.status, outcome.cause = "leak", "Memory grows with every step"
        outcome.detail = "\n".join([growth.describe(), *origins])
        if not origins and not growth.new_tensors:
            outcome.detail += "\nNo tensor that Python can see piles up, so it is in other objects or in the backend."
    return outcome


@contextmanager
def _older_objects_hidden() -> Iterator[None]:
    """Each reading scans the heap, of which the imported libraries are nearly all."""
    if gc.get_freeze_count():
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class _Births(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[tuple[weakref.ref[torch.Tensor], str]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ != "__get__":  # `.grad` and the like hand out tensors that were there before
            given = {id(value) for value in leaves((args, kwargs))}
            made = [x for x in leaves(result) if isinstance(x, torch.Tensor) and id(x) not in given]
            self.tensors += [(weakref.ref(tensor), user_line()) for tensor in made]
        return result


def _origins(step: Callable[[], object], steps: int) -> list[str]:
    births = _Births()
    with births:
        for _ in range(steps):
            step()
    for _ in range(2):  # which replace what is kept for one step only
        step()
    gc.collect()
    alive = [(tensor, line) for reference, line in births.tensors if (tensor := reference()) is not None]
    kinds = {line: tensor_kind(tensor) for tensor, line in alive}
    return [
        f"{count} more tensors in {steps} steps, such as {kinds[line]}, made at {line}"
        for line, count in Counter(line for _, line in alive).most_common(3)
    ]
