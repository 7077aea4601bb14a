"""One leak rule, whether it repeats a step itself or follows a running program."""

import gc

import pytest
import torch

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.checks import leaks
from pytest_amdgpu.program.later_steps import LaterSteps

WEIGHT = torch.ones(4, requires_grad=True)


def growing(piece):
    def step(kept):
        kept[:] = [torch.cat([*kept, piece])]

    return step


STEPS = {
    "generated text": (growing(torch.zeros(1, 1, dtype=torch.long)), "pass"),
    "a batch of generated text": (growing(torch.zeros(1, 64, dtype=torch.long)), "pass"),
    "a history of losses": (growing(torch.zeros(1)), "pass"),
    "a list of losses": (lambda kept: kept.append(torch.ones(4).sum()), "pass"),
    "a loss with its graph": (lambda kept: kept.append(WEIGHT.sum()), "leak"),
    "an output": (lambda kept: kept.append(torch.ones(2)), "leak"),
    "an integer output": (lambda kept: kept.append(torch.ones(2, dtype=torch.long)), "leak"),
    "an activation a step": (growing(torch.zeros(1, 4)), "leak"),
    "a label map a step": (growing(torch.zeros(1, 64, 64, dtype=torch.long)), "leak"),
}


def repeated(backend, step):
    return leaks.measure_growth(backend, step, warmup=2, steps=4).outcome()


def followed(backend, step):
    later = LaterSteps(backend)
    try:
        for _ in range(12):
            step()
            later.step()
    finally:
        gc.unfreeze()
    return later.leaks([], has_ended=True, most_joined=0)


@pytest.mark.parametrize("way", [repeated, followed])
@pytest.mark.parametrize("name", STEPS)
def test_both_ways_give_the_same_verdict(name, way):
    backend, kept, (step, status) = Cpu(), [], STEPS[name]
    backend.device = backend.open(0)
    assert way(backend, lambda: step(kept)).status == status


@pytest.mark.parametrize(("lost", "leaking"), [(0, []), (512, ["device"])])
def test_text_excuses_a_devices_whole_blocks_but_no_leak_beside_it(lost, leaking):
    def reading(step):
        device = 512 * (1 + 8 * step // 512) + lost * step
        return leaks.Reading(
            step, {"device": device, "live tensors": 8 * step, "host heap": 1, "host": 1}, 0, 3, 8 * step
        )

    for stride in (1, 4, 12, 16, 32):
        assert list(leaks.leak_rates([reading(step * stride) for step in range(1, 17)])) == leaking
