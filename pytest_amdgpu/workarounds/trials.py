"""The worker's side of the search: makes one call under some rules, judges it and times it."""

import importlib
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from pytest_amdgpu.checks.one_call import Replay
from pytest_amdgpu.numerics.call import Call, Operand
from pytest_amdgpu.numerics.portable import common_name
from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.workarounds.guards import applied
from pytest_amdgpu.workarounds.rules import Rule

_LIBRARIES = ("torchvision", "torchaudio")
_MOST_RUNS, _ENOUGH_SECONDS = 7, 0.2


def import_library_of(call: Call) -> None:
    """A saved call's name is never taken for any other module's."""
    if call.path[0] in _LIBRARIES:
        with suppress(Exception):
            importlib.import_module(call.path[0])


class TryCall(Task, frozen=True):
    """Runs one call with some workarounds in force, and judges its results.

    Its outcome has the call's time as `call_seconds`, if it is `timed` and did not raise.
    """

    call: Call
    rules: tuple[Rule, ...]
    """Those that have been verified already."""
    on_trial: tuple[Rule, ...] = ()
    values: str = ""
    """A file with the tensors of `original`, of which `call` is a variation."""
    original: Call | None = None
    timed: bool = False

    def plan(self, context: Context) -> Iterator[Step]:
        import_library_of(self.call)
        replay = Replay(self.call, context, values=self._values())

        def run() -> Outcome:
            device = context.backend.device.type
            with applied(self.rules, device), applied(self.on_trial, device, on_trial=True):
                outcome = replace(replay.run(), script="")
                if self.timed and outcome.status in ("pass", "mismatch"):
                    return outcome.with_metrics({"call_seconds": _seconds(replay, context)})
                return outcome

        yield Step(run, prepare=replay.prepare)

    def _values(self) -> Sequence[Tensor | None]:
        if not self.values or not self.original:
            return ()
        saved: dict[str, list[Tensor]] = {}
        for operand, value in zip(self.original.operands, torch.load(self.values, weights_only=True), strict=False):
            saved.setdefault(common_name(operand.name), []).append(value)
        given = [(operand, saved.get(common_name(operand.name))) for operand in self.call.operands]
        return [_fitted(values.pop(0), operand) if values else None for operand, values in given]


def _fitted(value: Tensor, operand: Operand) -> Tensor | None:
    """The program's values in a variation's shape, since they may be part of the trigger."""
    shape = operand.spec.shape
    if tuple(value.shape) == shape:
        return value
    if not value.numel() or not value.is_floating_point():  # an index may no longer be valid
        return None
    return value.flatten()[torch.arange(torch.Size(shape).numel()) % value.numel()].view(shape)


def _seconds(replay: Replay, context: Context) -> float:
    work: Any = replay.on_device()
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS:
        context.backend.synchronize()
        start = time.perf_counter()
        work()
        context.backend.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
