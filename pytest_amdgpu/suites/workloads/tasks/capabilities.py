"""Features that a backend may lack. Lacking one is `unsupported`; a wrong result or any other exception fails."""

import io
import re
from collections.abc import Callable, Iterator

import torch
from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.checks.compiled import MISSING_TOOLS
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.workloads.runner import Runner
from pytest_amdgpu.suites.workloads.tasks.steps import compared, watched
from pytest_amdgpu.suites.workloads.workload import workload

_DATA = torch.linspace(-2, 2, 24).reshape(4, 6)
# How torch says that it lacks a feature, where `Backend.classify` would take that for an error.
_REFUSALS = {
    "torch.compile": (
        *MISSING_TOOLS,
        r"KeyError: '{device}'",  # Inductor's tables are by device type
        r"Cannot access storage of OpaqueTensorImpl",  # Dynamo needs one, and DirectML's tensors have none
    ),
    "torch.distributed": (r"No backend type associated with device type",),
    "pinned_memory": (
        r"pinned memory allocator|pin_memory allocator|PinnedMemoryAllocator",
        r"accelerator device when none is available|Found no NVIDIA driver|No (CUDA|HIP) GPUs are available",
        r"CUDA driver version is insufficient",  # torch 2.4 pins through CUDA, whatever the device
    ),
}


def plan(context: Context, name: str, small: bool) -> Iterator[Step]:
    """Yields the step that tries the named feature on the device."""

    def run() -> Outcome:
        try:
            return _CHECKS[name](context.backend.device, small)
        except Exception as error:
            outcome = raised(context.backend, error)
            if context.backend.classify(error) == "error" and _is_refusal(name, context.backend, error):
                return outcome.failed(Cause.UNSUPPORTED, outcome.detail, "unsupported", outcome.cause)
            return outcome

    # The compiler's own CPU work would fill the profiler.
    yield Step(run) if name == "torch.compile" else watched(context, run)


def _is_refusal(name: str, backend: Backend, error: Exception) -> bool:
    text = backend.error_text(error)
    return any(re.search(pattern.format(device=backend.device.type), text) for pattern in _REFUSALS.get(name, ()))


def _compile(device: torch.device, small: bool) -> Outcome:
    def function(x: torch.Tensor) -> torch.Tensor:
        return (x.sin() * x).sum(1)

    compiled = torch.compile(function, backend="aot_eager" if small else "inductor", fullgraph=True)
    outcome = compared(compiled(_DATA.to(device)), function(_DATA))
    note = "Quick depth: only graph capture is tried, without Inductor's code generation."
    return replace(outcome, notes=[note]) if small else outcome


def _distributed(device: torch.device, small: bool) -> Outcome:
    """A group of one process, through a store in memory."""
    from torch import distributed

    if not distributed.is_available():
        raise NotImplementedError("this torch is built without torch.distributed")
    library = "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(library, store=torch_private.HashStore(), rank=0, world_size=1)
    try:
        tensor = _DATA.to(device, copy=True)
        distributed.all_reduce(tensor)
        return compared(tensor, _DATA)
    finally:
        distributed.destroy_process_group()


def _pinned_memory(device: torch.device, small: bool) -> Outcome:
    pinned = _DATA.pin_memory()
    if not pinned.is_pinned():
        raise NotImplementedError("pin_memory() does not pin")
    return compared(pinned.to(device, non_blocking=True), _DATA)


def _checkpoint(device: torch.device, small: bool) -> Outcome:
    """Training resumed from a checkpoint has to go on as if it had not stopped."""
    task = workload("mnist", small=True)
    original, resumed = Runner(task, device), Runner(task, device)
    assert original.optimizer
    assert resumed.optimizer
    batch = original.place(task.batch())
    original.train(batch)
    file = io.BytesIO()
    torch.save([original.model.state_dict(), original.optimizer.state_dict()], file)

    def load(**options: object) -> list[dict[str, object]]:
        return torch.load(io.BytesIO(file.getvalue()), **options)  # type: ignore[arg-type, no-any-return]

    model_state, optimizer_state = load(map_location="cpu", weights_only=False)
    resumed.model.load_state_dict(model_state)
    resumed.optimizer.load_state_dict(optimizer_state)
    outcome = compared(resumed.train(batch), original.train(batch).cpu())
    notes = []
    for option, value in (("weights_only", True), ("map_location", device)):
        try:
            load(**{"weights_only": False, option: value})
        except Exception:
            notes.append(f'torch.load with {option}={value} fails. Save from, and load to, "cpu".')
    return replace(outcome, notes=notes)


_CHECKS: dict[str, Callable[[torch.device, bool], Outcome]] = {
    "torch.compile": _compile,
    "torch.distributed": _distributed,
    "pinned_memory": _pinned_memory,
    "checkpoint": _checkpoint,
}
