"""How to try a workaround. The fallback suite does so on the device before it recommends one."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pytest_amdgpu.base.advice import advice_for


@dataclass(frozen=True)
class Workaround:
    applies_to: re.Pattern[str]
    """Matches a fallback's op, or an error."""
    advice: str
    applied: Callable[[], AbstractContextManager[Any]]


@contextmanager
def _plain_optimizer_loops() -> Iterator[None]:
    def choose_plain(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            group.update({option: False for option in ("foreach", "fused") if option in group})

    from torch.optim.optimizer import register_optimizer_step_pre_hook

    with register_optimizer_step_pre_hook(choose_plain):
        yield


@contextmanager
def _without_lerp() -> Iterator[None]:
    def lerp_(self: Tensor, end: Tensor, weight: float) -> Tensor:
        return self.add_((end - self) * weight)

    with _plain_optimizer_loops(), mock.patch.object(Tensor, "lerp_", lerp_):
        yield


def _unrolled_lstm(self: torch.nn.LSTM, inputs: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    linear = torch.nn.functional.linear
    input_weight, hidden_weight, input_bias, hidden_bias = self.parameters()
    hidden = cell = inputs.new_zeros(inputs.shape[0], self.hidden_size)
    outputs = []
    for step in inputs.unbind(1):
        gates = linear(step, input_weight, input_bias) + linear(hidden, hidden_weight, hidden_bias)
        admit, keep, candidate, emit = gates.chunk(4, 1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        hidden = emit.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs, 1), (hidden, cell)


_TRIALS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "optimizer-lerp": _without_lerp,
    "optimizer-foreach": _plain_optimizer_loops,
    "directml-recurrent": lambda: mock.patch.object(torch.nn.LSTM, "forward", _unrolled_lstm),
    "directml-inference-mode": lambda: mock.patch.object(torch, "inference_mode", torch.no_grad),
}
"""By the advice's id."""


def workaround_for(symptom: str) -> Workaround | None:
    advice = advice_for(symptom)
    if advice is None or advice.id not in _TRIALS:
        return None
    return Workaround(re.compile(advice.symptom), advice.fix, _TRIALS[advice.id])
