"""Where the tensors that pile up were made."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from pytest_amdgpu.base.trees import leaves


@dataclass(frozen=True)
class Origin:
    line: str
    kinds: list[str]
    """One for each tensor that was made there and kept."""
    steps: int

    def __str__(self) -> str:
        if self.steps == 1:
            return f"Each step keeps a {self.kinds[-1]}, made at {self.line}"
        return f"{len(self.kinds)} more tensors in {self.steps} steps, such as {self.kinds[-1]}, made at {self.line}"


def tensor_kind(tensor: torch.Tensor) -> str:
    graph = " with grad_fn" if tensor.grad_fn else ""
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}{graph}"


class _Births(TorchFunctionMode):
    def __init__(self, locate: Callable[[], str]) -> None:
        super().__init__()
        self._locate = locate
        self.tensors: list[tuple[weakref.ref[torch.Tensor], str]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") != "__get__":  # `.grad` and the like hand out tensors that were there before
            given = {id(value) for value in leaves((args, kwargs))}
            made = [x for x in leaves(result) if isinstance(x, torch.Tensor) and id(x) not in given]
            self.tensors += [(weakref.ref(tensor), self._locate()) for tensor in made]
        return result


def trace_origins(step: Callable[[], object], steps: int, cycle: int, locate: Callable[[], str]) -> tuple[Origin, ...]:
    """The line that keeps the most comes first."""
    births = _Births(locate)
    with births:
        for _ in range(steps):
            step()
    for _ in range(2 * cycle):  # which replace what is kept for one step only
        step()
    gc.collect()
    kinds: dict[str, list[str]] = defaultdict(list)
    for reference, line in births.tensors:
        if (tensor := reference()) is not None and not is_lazy(tensor):
            kinds[line].append(tensor_kind(tensor))
    return tuple(Origin(line, kinds[line], steps) for line in sorted(kinds, key=lambda line: -len(kinds[line])))
