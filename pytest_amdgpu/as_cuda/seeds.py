"""Random generators. A backend without its own draws from the CPU's."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.as_cuda.mapping import Mapping, names_cuda
from pytest_amdgpu.backends.sim.accelerator import generator_class


def install(mapping: Mapping) -> None:
    def own(name: str) -> Any:
        return getattr(getattr(torch, mapping.device.type, None), name, None)

    def get_state(device: Any = None) -> Tensor:
        state: Tensor = (own("get_rng_state") or torch.get_rng_state)()
        return state

    def set_state(new_state: Tensor, device: Any = None) -> None:
        if new_state.shape == torch.get_rng_state().shape:
            torch.set_rng_state(new_state)
        elif new_state.shape == get_state().shape:  # else a checkpoint brought it from a real CUDA card
            own("set_rng_state")(new_state)

    def seed(seed: int) -> None:
        torch.manual_seed(seed)

    answers: dict[str, Any] = {
        "manual_seed": seed,
        "manual_seed_all": seed,
        "seed": torch.seed,
        "seed_all": torch.seed,
        "initial_seed": torch.initial_seed,
        "get_rng_state_all": lambda: [get_state()],
        "set_rng_state_all": lambda new_states: set_state(new_states[0]),
    }
    for module in (torch.cuda, torch.cuda.random):
        for name, answer in answers.items():
            mapping.answer(module, name, answer)
        # `fork_rng` calls these for the user.
        mapping.answer(module, "get_rng_state", get_state, insiders_too=True)
        mapping.answer(module, "set_rng_state", set_state, insiders_too=True)
    usual = torch.Generator

    def generator(device: Any) -> torch.Generator:
        if not names_cuda(device):
            return usual(device)
        device = mapping.translate(device, 'torch.Generator("cuda")')
        with contextlib.suppress(RuntimeError):
            return usual(device)
        return usual()

    mapping.set(torch, "Generator", generator_class(generator))
