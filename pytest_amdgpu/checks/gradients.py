"""A model's gradients are judged as one vector. This does so without holding more than one set of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from pytest_amdgpu.base import heap
from pytest_amdgpu.numerics.compare import Policy, Sizes, as_real, sizes_of

_IN_NORM = Policy(norm=0.0)


def take_gradient(source: Tensor) -> Tensor:
    """Takes a tensor's gradient off it, as real numbers in a row on the CPU. No gradient is one of zeros."""
    grad, source.grad = source.grad, None
    if grad is None:
        return torch.zeros(1, device="cpu").expand(source.numel() * (1 + source.is_complex()))
    heap.note_copy(source.numel() * source.element_size())
    return as_real(grad.detach().cpu().to_dense()).flatten()


def joined(gradients: list[Tensor]) -> Tensor:
    """Empties the list into one float32 vector."""
    whole = torch.empty(sum(map(len, gradients)), dtype=torch.float32, device="cpu")
    for part in whole.split(list(map(len, gradients))):
        part.copy_(gradients.pop(0))
    return whole


@contextmanager
def _on_each_gradient(sources: list[Tensor], take: Callable[[int, Tensor], object]) -> Iterator[None]:
    with ExitStack() as hooks:
        for number, source in enumerate(sources):
            hooks.enter_context(source.register_post_accumulate_grad_hook(partial(take, number)))
        yield


def dropping_gradients(sources: list[Tensor]) -> AbstractContextManager[None]:
    """For a backward pass of which only the ops are wanted."""
    return _on_each_gradient(sources, lambda _, source: setattr(source, "grad", None))


class GradientGap:
    """Measures a device's gradients against the CPU's as autograd finishes each of those, which is then freed."""

    def __init__(self, actual: list[Tensor]) -> None:
        self._actual = actual
        self._sizes = Sizes()
        self._measured: list[int] = []

    @contextmanager
    def measuring(self, sources: list[Tensor]) -> Iterator[None]:
        """Surrounds the backward pass on the CPU."""
        with _on_each_gradient(sources, self._measure):
            yield
        for number in set(range(len(sources))) - set(self._measured):
            self._measure(number, sources[number])

    def _measure(self, number: int, source: Tensor) -> None:
        expected = take_gradient(source)
        is_comparable = number < len(self._actual) and self._actual[number].shape == expected.shape
        self._measured.append(number if is_comparable else -1)
        if is_comparable:
            self._sizes += sizes_of(self._actual[number], expected, _IN_NORM)

    def is_within(self, policy: Policy) -> bool:
        """False also if a gradient came in several terms, as reentrant checkpoints give a shared weight's."""
        return sorted(self._measured) == list(range(len(self._actual))) and self._sizes.are_within(policy)
