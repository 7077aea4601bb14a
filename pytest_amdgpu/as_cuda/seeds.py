"""Random generators. A backend without its own draws from the CPU's."""

import contextlib
import sys
import types
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.as_cuda.mapping import DISGUISE, Function, Mapping, names_cuda
from pytest_amdgpu.as_cuda.runtime import modules
from pytest_amdgpu.backends.sim.accelerator import class_made_by


def install(mapping: Mapping) -> None:
    """Redirects CUDA's seeds and random states to the generator that the selected device uses."""

    def own(name: str) -> Any:
        return getattr(getattr(torch, mapping.device.type, None), name, None)

    def get_state() -> Tensor:
        state: Tensor = (own("get_rng_state") or torch.get_rng_state)()
        return state

    def set_state(new_state: Tensor) -> None:
        if new_state.shape == torch.get_rng_state().shape:
            torch.set_rng_state(new_state)
        elif new_state.shape == get_state().shape:  # else a checkpoint brought it from a real CUDA card
            own("set_rng_state")(new_state)

    def set_states(new_states: Any) -> None:
        for state in list(new_states)[:1]:
            set_state(state)

    def seed(seed: int) -> None:
        torch.manual_seed(seed)

    answers: dict[str, Function] = {
        **dict.fromkeys(("manual_seed", "manual_seed_all"), seed),
        **dict.fromkeys(("seed", "seed_all"), lambda: seed(torch.seed())),
        "initial_seed": torch.initial_seed,
        "get_rng_state_all": lambda: [get_state()],
        "set_rng_state_all": set_states,
    }
    for module in modules("random"):
        for name, answer in answers.items():
            mapping.answer(module, name, answer)
        # `fork_rng` calls these for the user.
        mapping.answer(module, "get_rng_state", get_state, insiders_too=True)
        mapping.answer(module, "set_rng_state", set_state, insiders_too=True)
    mapping.set(torch.cuda, "default_generators", (torch.default_generator,))
    _generators(mapping)


def _generators(mapping: Mapping) -> None:
    usual, real = torch.Generator, type(torch.default_generator)

    def device_of(generator: torch.Generator) -> torch.device:
        found: torch.device = vars(real)["device"].__get__(generator)
        return DISGUISE if mapping.disguised and not mapping.is_insider(sys._getframe(1)) else found

    disguised = types.new_class("Generator", (real,), exec_body=lambda body: body.update(device=property(device_of)))

    def generator(device: Any = "cpu") -> Any:
        if not names_cuda(device):
            return usual(device)
        device = mapping.translate(device, 'torch.Generator("cuda")')
        with contextlib.suppress(RuntimeError):
            return disguised(usual(device).device)
        return disguised()

    mapping.set(torch, "Generator", class_made_by(real, generator))
