"""Checks every aten op of a model against the CPU, in higher precision, from that op's own inputs.

No tolerance on a model's output catches a 1% fault in float16, and none can say where it is. This does both.
"""

import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pytest_amdgpu import torch_private
from pytest_amdgpu.checks.errors import OP_LIMITS, distance, in_words, norm
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.tracing import PlainDispatchMode
from pytest_amdgpu.ops.case import leaves, map_leaves
from pytest_amdgpu.torch_private import OpOverload

# Uninitialised results, and ops whose results depend on their input's strides, which a copy does not keep.
_UNCHECKED = re.compile(r"empty|resize|^set_$|as_strided|_local_scalar_dense|^_record_function|_copy_from|_amp_")
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


@dataclass(frozen=True)
class WrongOp:
    op: str
    module: str
    phase: str
    dtype: torch.dtype
    error: float

    def __str__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        return f"{self.op}{where} {in_words(self.error)} ({self.phase}, {str(self.dtype).removeprefix('torch.')})"


class OpChecker(PlainDispatchMode):
    """Keeps the first op that is wrong."""

    def __init__(self, tracker: ModuleTracker, alive: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._tracker, self._alive = tracker, alive
        self.wrong: WrongOp | None = None
        self.checked = 0

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.wrong or not _is_checkable(func, args, kwargs):
            return func(*args, **kwargs)
        with torch_private.without_autocast():
            given = map_leaves(_host_copy, (tuple(args), kwargs))
        result = func(*args, **kwargs)
        with torch_private.without_autocast():
            self._check(func, given, _results(func, result, args))
        return result

    def _check(self, func: OpOverload, given: Any, results: list[Any]) -> None:
        self._alive()
        references = _on_cpu(func, map_leaves(_widened, given))
        self.checked += bool(references)
        for position, (result, reference) in enumerate(zip(results, references, strict=False)):
            if not isinstance(result, torch.Tensor) or not isinstance(reference, torch.Tensor):
                continue
            actual = result.detach().cpu()
            limit = OP_LIMITS.get(actual.dtype, 0.0)
            denormals = torch.finfo(actual.dtype).tiny * math.sqrt(actual.numel()) if limit else 0.0
            apart, size = distance(actual, reference), norm(reference)
            if apart > limit * size + denormals and apart > _lawful_distance(func, given, position, reference):
                phase = "backward" if torch_private.current_autograd_node() else "forward"
                error = apart / size if size else math.inf
                self.wrong = WrongOp(func.name(), self._tracker.current, phase, actual.dtype, error)
                return


def _is_checkable(func: OpOverload, args: Any, kwargs: Any) -> bool:
    if func.is_view or _UNCHECKED.search(func._opname):
        return False
    # A workspace is laid out for the dtype that made it. In another, oneDNN's LSTM writes past its end.
    if any(argument.name == "workspace" for argument in func._schema.arguments):
        return False
    # Attention is tagged as random because of its dropout argument.
    if torch.Tag.nondeterministic_seeded in func.tags and (
        "attention" not in func._opname or _drops(func, args, kwargs)
    ):
        return False
    return all(x.layout == torch.strided and not x.is_complex() for x in leaves(args) if isinstance(x, torch.Tensor))


def _drops(func: OpOverload, args: Any, kwargs: Any) -> bool:
    names = [argument.name for argument in func._schema.arguments]
    return bool({**dict(zip(names, args, strict=False)), **kwargs}.get("dropout_p"))


def _host_copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_WIDER.get(value.dtype, value.dtype), copy=True)
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _results(func: OpOverload, result: Any, args: Any) -> list[Any]:
    """What can be compared. A forward op's further results are indices with ties, or a backend's own notes."""
    if result is None:  # foreach ops write to their first argument
        return list(leaves(args[0]))
    if isinstance(result, tuple) and "backward" not in func._opname:
        return [result[0]]
    return list(leaves(result))


def _on_cpu(func: OpOverload, given: Any) -> list[Any]:
    """Nothing, for the ops that only this backend has."""
    args, kwargs = given
    with contextlib.suppress(RuntimeError, TypeError):
        return _results(func, func(*args, **kwargs), args)
    return []


def _lawful_distance(func: OpOverload, given: Any, position: int, reference: torch.Tensor) -> float:
    """How far a correct kernel may be where terms cancel: the CPU's own error, and that of float32 partial sums."""
    own = _on_cpu(func, map_leaves(_host_copy, given))[position:]
    if not reference.is_floating_point():
        return distance(own[0], reference) if own else 0.0
    terms = max((x.numel() for x in leaves(given) if isinstance(x, torch.Tensor)), default=1)
    amplitude = torch.finfo(torch.float32).eps * math.sqrt(min(terms, 4096))
    generator = torch.Generator().manual_seed(0)

    def jitter(value: Any) -> Any:
        wide = _widened(value)
        if isinstance(wide, torch.Tensor) and wide.is_floating_point():
            return wide * (1 + amplitude * torch.randn(wide.shape, generator=generator, dtype=wide.dtype, device="cpu"))
        return wide

    moved = _on_cpu(func, map_leaves(jitter, given))[position:]
    distances = [2 * distance(run[0], reference) for run in (own, moved) if run and run[0] is not None]
    return max((apart for apart in distances if math.isfinite(apart)), default=0.0)
