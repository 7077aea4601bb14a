"""Small computations with known answers, which tell whether a device works, and whether it still does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.document import Status
from pytest_amdgpu.results.outcomes import Outcome

_PROBES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "copy": lambda x: x,
    "elementwise": lambda x: x + x,
    "reduction": lambda x: x.sum(1),
    "matmul": lambda x: x @ x,
}


def run_probe(backend: Backend, name: str) -> Outcome:
    data, expected = _data_and_answer(name)
    try:
        actual = _PROBES[name](data.to(backend.device, copy=True)).cpu()
    except Exception as error:
        return raised(backend, error)
    found = actual.float()
    if found.shape == expected.shape and (torch.equal(found, expected) or torch.allclose(found, expected, rtol=1e-2)):
        return Outcome(status="pass")
    return Outcome(status="mismatch", detail=f"expected {expected.flatten().tolist()}, got {actual.flatten().tolist()}")


@cache
def _data_and_answer(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    data = torch.arange(1.0, 10.0, dtype=torch.float32).reshape(3, 3)
    return data, _PROBES[name](data)


def symptom(backend: Backend, health: Mapping[str, Status]) -> str:
    """What now goes worse than on the fresh device, or "" if nothing does."""
    for name, fresh in health.items():
        if fresh in ("pass", "mismatch"):
            outcome = run_probe(backend, name)
            if outcome.status not in ("pass", fresh):
                return f"the {name} probe, which worked at the start, now gives: {outcome.detail}"
    return ""


def plan_probe(context: Context, name: str) -> Iterator[Step]:
    """Yields the step that runs the named probe."""
    yield Step(partial(run_probe, context.backend, name), prepare=lambda: f"the {name} probe")


def plan_dtype(context: Context, dtype: str) -> Iterator[Step]:
    """Yields the step that copies a tensor of this dtype to the device and back."""

    def round_trip() -> Outcome:
        torch.ones(3, dtype=getattr(torch, dtype)).to(context.backend.device).cpu()
        return Outcome(status="pass")

    yield Step(round_trip, prepare=lambda: f"a copy of a {dtype} tensor")


def plan_capability(context: Context, name: str) -> Iterator[Step]:
    """Whether a small computation runs at all. The suites say whether it is right."""

    def attempt() -> Outcome:
        device, functional = context.backend.device, torch.nn.functional
        dtype = torch.float16 if name == "flash_attention" else getattr(torch, name)
        x = torch.ones(1, 2, 8, 64, dtype=dtype if isinstance(dtype, torch.dtype) else None).to(device)
        with _mode(name, device):  # a view of a tensor from outside the mode is what DirectML refuses
            result = (
                functional.linear(x, x[0, 0])
                if name != "flash_attention"
                else functional.scaled_dot_product_attention(x, x, x)
            )
        works = result.cpu().dtype == (torch.float16 if name == "autocast" else x.dtype)
        # Other backends ignore the choice of kernel.
        return Outcome(
            status="pass" if works and (name != "flash_attention" or device.type == "cuda") else "unsupported"
        )

    yield Step(attempt, prepare=lambda: f"the {name} probe")


def _mode(name: str, device: torch.device) -> AbstractContextManager[object]:
    if name == "flash_attention":
        return sdpa_kernel(SDPBackend.FLASH_ATTENTION)
    if name == "autocast":
        return torch.autocast(device.type, torch.float16)
    return torch.inference_mode(name == "inference_mode")
