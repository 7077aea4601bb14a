"""Makes a workload of a named model."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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
    "": hub.from_bare_name,
    "hf": hub.from_hub,
    "timm": lambda named: vision.from_timm(named.name),
    "torchvision": lambda named: vision.from_torchvision(named.name),
}
_LIBRARIES = {"huggingface_hub": "transformers", **{n: n for n in ("transformers", "timm", "torchvision", "diffusers")}}
_WITH_A_BATCH = "To give inputs yourself, name a MODULE:FUNCTION that returns the model and a batch."


class WithItsInputs(nn.Module):
    """Takes one tensor, as a workload's model does. The other inputs are buffers, and move with it."""

    def __init__(self, example: Example) -> None:
        super().__init__()
        self.model = example.model
        self._inputs = map_tensors(lambda _: torch.empty(0), (tuple(example.args), example.kwargs))
        for number, tensor in enumerate(tensors_in((example.args, example.kwargs))[1:]):
            self.register_buffer(f"input{number}", tensor.detach().cpu())

    def forward(self, first: Tensor) -> Any:
        given = iter([first, *self._buffers.values()])
        args, kwargs = map_tensors(lambda _: next(given), self._inputs)  # type: ignore[arg-type, return-value]
        return self.model(*args, **kwargs)


def named_workload(named: NamedModel, alive: Callable[[], None]) -> Workload:
    """Loads a model by its name, with a batch for it. Raises Unavailable, with the cause, if it can't."""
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
    raise Unavailable(f"{named.label if named.source else named.name}: {why}")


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
    if not tensors_in((example.args, example.kwargs)):
        raise Underivable("its batch has no tensor in it.")
    model, first = WithItsInputs(example).cpu().eval(), _first_input(example)
    if failure := _failure_on_the_cpu(example, training=False):
        raise Underivable(f"on the CPU it fails with the inputs that it was given ({failure}).")
    notes = [*example.notes, f"Its first input has the shape {list(first.shape)}."]
    if example.is_untrained:
        _settle_running_statistics(model, first)
        notes.append("The weights are random, so an overflow that trained ones cause would not show.")
    if failure := _failure_on_the_cpu(example, training=True):
        notes.append(f"It can't be trained from its inputs alone, on the CPU either ({failure}).")
    return replace(_workload(example, is_trained=not failure), notes=notes)


def _workload(example: Example, is_trained: bool) -> Workload:
    first = _first_input(example)
    return Workload(
        partial(copy.deepcopy, WithItsInputs(example)),
        lambda *_: (first.clone(), torch.zeros(())),
        len(first) if first.dim() else 1,
        partial(torch.optim.AdamW, lr=1e-6) if is_trained else None,
        loss=lambda output, _: _loss(output),
        converted=partial(_converted, example.stays_in_float32),
        has_fixed_shapes=True,
        resized=partial(_resized, example),
    )


def _first_input(example: Example) -> Tensor:
    return tensors_in((example.args, example.kwargs))[0].detach().cpu()


def _loss(output: Any) -> Tensor:
    """Every output that has a gradient counts, so that the backward pass goes through each branch."""
    parts = [torch.view_as_real(y) if y.is_complex() else y.float() for y in tensors_in(output) if y.requires_grad]
    if not (terms := [(part * part).mean() for part in parts if part.numel()]):
        raise Unavailable("no output has a gradient")
    return sum(terms[1:], terms[0])


def _failure_on_the_cpu(example: Example, training: bool) -> str:
    """Why a step fails on the CPU, where no device is to blame, or "" if it works."""
    try:
        model = copy.deepcopy(WithItsInputs(example)).train(training)
        with torch.set_grad_enabled(training):
            output = model(_first_input(example).clone())
            if training:
                torch.autograd.backward(_loss(output))
    except Exception as error:
        line = str(error).strip().partition("\n")[0]
        return line if isinstance(error, Unavailable) else f"{type(error).__name__}: {line:.200}"
    return "" if tensors_in(output) else f"it returns a {type(output).__name__} with no tensor in it"


def _resized(example: Example, size: int, training: bool) -> Workload:
    """The same model with a batch of another size. Its samples are repeated, so that their values stay valid."""
    inputs = tensors_in((example.args, example.kwargs))
    alike = [x for x in inputs if x.dim() and len(x) and x.shape[:1] == inputs[0].shape[:1]]

    def with_rows_of(batched: Sequence[Tensor]) -> Example:
        def resize(x: Tensor) -> Tensor:
            return x[torch.arange(size) % len(x)] if any(x is other for other in batched) else x

        return replace(example, args=map_tensors(resize, example.args), kwargs=map_tensors(resize, example.kwargs))

    failure = "its first input has no batch dimension"
    # Another input may be as long as the batch by chance.
    for count in dict.fromkeys([len(alike), 1] if alike else []):
        if not (failure := _failure_on_the_cpu(other := with_rows_of(alike[:count]), training)):
            return _workload(other, training)
    raise Unavailable(failure)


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
