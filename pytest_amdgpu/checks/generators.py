"""Notices that the random number generators were used, and leaves them as the user had them."""

import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy
import torch


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Restores the random states of Python, NumPy, torch and the device after the block."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(numpy.random.set_state, numpy.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        module = getattr(torch, device.type, None)
        if hasattr(module, "get_rng_state"):  # DirectML draws from the CPU's generator
            restore.callback(module.set_rng_state, module.get_rng_state(device), device)  # type: ignore[union-attr]
        yield


@contextmanager
def seeded_generators() -> Iterator[None]:
    """The host's generators give the same numbers in each such block."""
    with keeping_generators(torch.device("cpu")):
        random.seed(0)
        numpy.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield


def generator_states() -> tuple[object, ...]:
    """Takes a snapshot of the host's random states, to tell later whether numbers were drawn."""
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), pickle.dumps(numpy.random.get_state())
