"""Decides, from a program's calls, what its steps are and which of its work is new."""

from collections import Counter

import torch
from torch import nn

CHECKED = 2
"""How often each kind of work is checked op by op. An optimizer's first step differs from all later ones."""
CALL, BACKWARD, UPDATE = "model call", "gradient step", "optimizer step"


class Pacing:
    def __init__(self) -> None:
        self.unit = CALL
        self.steps = 0
        self.calls_since_step = 0
        self._seen: Counter[tuple[object, ...]] = Counter()
        self._last_call: tuple[object, ...] = ()
        self._backwards = 0
        self._leader = 0
        self._overtaking: Counter[int] = Counter()

    def count_in(self, unit: str) -> bool:
        """Training outranks inference. Returns whether the count starts again."""
        order = (CALL, BACKWARD, UPDATE)
        if is_higher := order.index(unit) > order.index(self.unit):
            self.unit, self.steps = unit, 0
        return is_higher

    def is_new_call(self, model: nn.Module) -> bool:
        self.calls_since_step += 1
        self._last_call = id(model), model.training, torch.is_grad_enabled()
        return self._is_new(CALL, *self._last_call)

    @property
    def is_within_a_first_step(self) -> bool:
        """One step may call a model many times, and its backward pass is judged from all of them."""
        return self.unit != CALL and self._backwards < CHECKED and torch.is_grad_enabled()

    def is_new_backward(self) -> bool:
        self._backwards += 1
        return self._is_new(BACKWARD, *self._last_call)

    def is_new_update(self, optimizer: object) -> bool:
        return self._is_new(UPDATE, id(optimizer))

    def has_checked(self, optimizer: object) -> bool:
        return self._seen[UPDATE, id(optimizer)] >= CHECKED

    def leads(self, optimizer: object) -> bool:
        """Of several optimizers, as in a GAN, the one that steps most often gives the steps."""
        self._overtaking[id(optimizer)] += 1
        if self._leader in (0, id(optimizer)) or self._overtaking[id(optimizer)] > 1:
            self._leader = id(optimizer)
            self._overtaking.clear()
        return self._leader == id(optimizer)

    def step(self) -> None:
        self.steps += 1
        self.calls_since_step = 0

    def _is_new(self, *kind: object) -> bool:
        self._seen[kind] += 1
        return self._seen[kind] <= CHECKED
