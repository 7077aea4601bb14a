"""Makes a workload of a named model."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.trees import map_tensors, tensors_in
from pytest_amdgpu.suites.workloads.named import hub, own, vision
from pytest_amdgpu.suites.workloads.named.example import Example, Underivable
from pytest_amdgpu.suites.workloads.named.names import NamedModel
from pytest_amdgpu.suites.workloads.workload import Unavailable, Workload

_SOURCES: dict[str, Callable[[NamedModel], Example]] = {
    "hf": hub.from_hub,
    "timm": lambda named: vision.from_timm(named.name),
    "torchvision": lambda named: vision.from_torchvision(named.name),
}
_LIBRARIES = {"huggingface_hub": "transformers", **{n: n for n in ("transformers", "timm", "torchvision", "diffusers")}}
_WITH_A_BATCH = "To give inputs yourself, name a MODULE:FUNCTION that returns the model and a batch."


class WithItsInputs(nn.Module):
    """Takes one tensor and gives one, as a workload's model does. The other inputs are buffers, and move with it."""

    def __init__(self, example: Example) -> None:
        super().__init__()
        self.model = example.model
        self._inputs = map_tensors(lambda _: torch.empty(0), (tuple(example.args), example.kwargs))
        for number, tensor in enumerate(tensors_in((example.args, example.kwargs))[1:]):
            self.register_buffer(f"input{number}", tensor.detach().cpu())

    def forward(self, first: Tensor) -> Tensor:
        given = iter([first, *self._buffers.values()])
        args, kwargs = map_tensors(lambda _: next(given), self._inputs)  # type: ignore[arg-type, return-value]
        return next(output for output in tensors_in(self.model(*args, **kwargs)) if output.is_floating_point())


def named_workload(named: NamedModel, alive: Callable[[], None]) -> Workload:
    with _staying_alive(alive):
        try:
            return _defined(named)
        except SetupError as error:
            why = f"{error} {_WITH_A_BATCH}" if isinstance(error, Underivable) else str(error)
        except ModuleNotFoundError as error:
            library = _LIBRARIES.get(error.name or "")
            why = f"it needs {library}: run `pip install {library}`." if library else f"{error}."
        except Exception as error:
            why = f"it does not load ({type(error).__name__}: {str(error).strip():.400})"
    raise Unavailable(f"{named.label}: {why}")


@contextlib.contextmanager
def _staying_alive(alive: Callable[[], None]) -> Iterator[None]:
    """A download may take any time, and the device has no part in it."""
    is_done = threading.Event()

    def beat() -> None:
        while not is_done.wait(1):
            alive()

    (thread := threading.Thread(target=beat)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


@lru_cache(maxsize=1)
def _defined(named: NamedModel) -> Workload:
    torch.manual_seed(0)
    example = _SOURCES.get(named.source, own.from_function)(named)
    if not (inputs := tensors_in((example.args, example.kwargs))):
        raise Underivable("its batch has no tensor in it.")
    model, first = WithItsInputs(example).cpu(), inputs[0].detach().cpu()
    try:
        with torch.no_grad():
            model.eval()(first)
    except Exception as error:
        raise Underivable(f"on the CPU it fails with the inputs that it was given ({error!r:.300}).") from None
    untrainable = _why_it_does_not_train(model, first)
    notes = [*example.notes, f"One batch is used throughout; its first input has the shape {list(first.shape)}."]
    if example.is_untrained:
        _settle_running_statistics(model, first)
        notes.append("The weights are random, so an overflow that trained ones cause would not show.")
    return Workload(
        partial(copy.deepcopy, model),
        lambda *_: (first.clone(), torch.zeros(())),
        len(first) if first.dim() else 1,
        None if untrainable else partial(torch.optim.AdamW, lr=1e-6),
        loss=lambda output, _: (output.float() * output.float()).mean(),
        notes=[*notes, *filter(None, [untrainable])],
        converted=partial(_converted, example.stays_in_float32),
        has_fixed_shapes=True,
    )


def _why_it_does_not_train(model: nn.Module, first: Tensor) -> str:
    try:
        if not copy.deepcopy(model).train()(first).requires_grad:
            return "It is not trained here: its output has no gradient."
    except Exception as error:
        return f"It is not trained here: on the CPU too, training mode fails with these inputs ({error!r:.160})."
    return ""


def _settle_running_statistics(model: nn.Module, first: Tensor) -> None:
    """With those of a new network, each block doubles the variance, and that overflows float16 on any device."""
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    usual: list[Any] = [norm.momentum for norm in norms]
    for norm in norms:
        vars(norm.train())["momentum"] = 1.0
    with torch.no_grad():
        model(first)
    for norm, momentum in zip(norms, usual, strict=True):
        vars(norm.eval())["momentum"] = momentum


def _converted(kept: Sequence[str] | None, model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """As transformers loads a model in that dtype: without some modules, and without buffers that it computes."""
    if kept is None:
        return model.to(dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(f".{module}." in f".{name}." for module in kept):
            tensor.data = tensor.data.to(dtype)
    return model
