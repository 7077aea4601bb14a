"""A private copy of the user's model, on one device, with the batch that it is to run."""

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from pytest_amdgpu.base.sample_data import weights
from pytest_amdgpu.base.trees import named_leaves, tensors_in
from pytest_amdgpu.checks.batches import placed
from pytest_amdgpu.checks.compiled import eagerly, naming_compiler_failures
from pytest_amdgpu.checks.duplication import UnfitModel, duplicate
from pytest_amdgpu.checks.generators import generator_states, seeded_generators
from pytest_amdgpu.checks.gradients import joined, take_gradient
from pytest_amdgpu.checks.streams import wait_for
from pytest_amdgpu.numerics.custom_kernels import detour

ModelSource = nn.Module | Callable[[], nn.Module]
CPU = torch.device("cpu")
HALVES = (torch.float16, torch.bfloat16)
GRADIENTS = "the gradients"
Leaves = dict[str, torch.Tensor]
AroundBackward = Callable[[list[torch.Tensor]], AbstractContextManager[object]]
"""It is given the tensors that are to get a gradient."""


def load(source: ModelSource, argument: str) -> nn.Module:
    """Gets the model from a module or a function that returns one. `argument` names it in errors."""
    model = source() if callable(source) and not isinstance(source, nn.Module) else source
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{argument} has to be a torch.nn.Module, or a function that returns one; it gave {type(model).__name__}."
        )
    if empty := next((name for name, weight in model.named_parameters() if weight.is_meta), None):
        raise UnfitModel(f"{argument}'s `{empty}` is on the meta device, so it has no values. Load the weights first.")
    return model


def _tied_parameters(model: nn.Module) -> dict[str, str]:
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    names = {name: first_names[id(parameter)] for name, parameter in model.named_parameters(remove_duplicate=False)}
    return {name: first for name, first in names.items() if name != first}


class Subject:
    """The copy of a model and its batch that a check runs, so that the user's own stay as they are."""

    def __init__(
        self,
        model: nn.Module,
        batch: Any,
        device: torch.device,
        dtype: torch.dtype | None = None,
        watch: AbstractContextManager[object] | None = None,
    ) -> None:
        """`dtype` replaces that of the floating-point weights and inputs. `watch` surrounds each call of the model."""
        __tracebackhide__ = True
        self._batch, self._watch = batch, watch or contextlib.nullcontext()
        self._sources: list[torch.Tensor] = []
        self.model = duplicate(model, device)
        if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
            self._initialize_lazy_modules()
        tied = _tied_parameters(self.model)
        if dtype:  # `to(dtype)` would convert complex weights too
            self.model._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        self.model.to(device)
        for name, first in tied.items():  # moving to an extension's device unties them
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, self.model.get_parameter(first))
        _refresh_scripted_rnns(self.model)
        self.device, self.input_dtype, self.drew_random_numbers = device, dtype, False

    def _initialize_lazy_modules(self) -> None:
        """On the CPU and from one seed, so that every copy gets the same weights."""
        self.model.to(CPU)
        self.device, self.input_dtype = CPU, next((dtype for dtype in HALVES if self.dtypes == {dtype}), None)
        with seeded_generators():
            self.run()

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {x.dtype for x in (*self.model.parameters(), *self.model.buffers()) if x.is_floating_point()}

    def run(self, backward: bool = False) -> Leaves:
        """Every output, on the CPU; with `backward`, all gradients too, as one vector."""
        outputs = self.outputs(backward)
        return outputs | {GRADIENTS: joined(self.take_gradients())} if backward else outputs

    def take_gradients(self) -> list[torch.Tensor]:
        """Moves the last backward pass's gradients to the CPU, one at a time."""
        sources, self._sources = self._sources, []
        return [take_gradient(source) for source in sources]

    def outputs(self, backward: bool = False, around_backward: AroundBackward = contextlib.nullcontext) -> Leaves:
        """Every output, on the CPU. With `backward`, the gradients are left where autograd puts them."""
        inputs: list[torch.Tensor] = []

        def place(tensor: torch.Tensor) -> torch.Tensor:
            inputs.append(self._place(tensor, backward))
            return inputs[-1]

        args, kwargs = _arguments(self.model, placed(self._batch, place))
        if backward:
            _let_rnns_train(self.model)
        before = generator_states()
        compiling = eagerly() if self.device.type == "cpu" else naming_compiler_failures(self.device)
        custom_ops = detour() if self.device.type == "cpu" else contextlib.nullcontext()
        with compiling, custom_ops, torch.set_grad_enabled(backward):
            with self._watch:
                output = self.model(*args, **kwargs)
            self.drew_random_numbers = before != generator_states()
            if any(x.is_cpu for x in tensors_in(output)):  # a copy may be on its way
                wait_for(self.device)
            leaves = {name: torch.as_tensor(leaf).detach().cpu() for name, leaf in named_leaves(output)}
            if not tensors_in(output):
                raise TypeError(f"the model returned {type(output).__name__}, with no tensor in it to compare.")
            if backward:
                self._differentiate(output, inputs, around_backward)
        return leaves

    def _place(self, tensor: torch.Tensor, backward: bool) -> torch.Tensor:
        dtype = self.input_dtype if tensor.is_floating_point() else None
        moved = tensor.detach().to(dtype or tensor.dtype).to(self.device, copy=True)
        return moved.requires_grad_(backward and tensor.requires_grad)

    def _differentiate(self, output: Any, inputs: list[torch.Tensor], around: AroundBackward) -> None:
        outputs = [y for y in tensors_in(output) if y.requires_grad]
        sources = [x for x in (*self.model.parameters(), *inputs) if x.requires_grad and x.is_leaf and not is_lazy(x)]
        if not outputs or not sources:
            raise ValueError("backward=True, but no output of the model requires a gradient.")
        # Scaled as a mean loss would be, so that half precision has room.
        upstream = [weights(y.shape, number) / math.sqrt(y.numel() or 1) for number, y in enumerate(outputs)]
        for source in sources:
            source.grad = None
        upstream = [u.to(y.dtype).to(y.device) for u, y in zip(upstream, outputs, strict=True)]
        with around(sources):
            torch.autograd.backward(outputs, upstream)  # reentrant checkpointing refuses autograd.grad
        self._sources = sources


def _refresh_scripted_rnns(model: nn.Module) -> None:
    """An RNN keeps a second list of its weights, which `to` updates only in Python's own class."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule) and (names := getattr(module, "_flat_weights_names", None)):
            module._flat_weights = [getattr(module, name) for name in names]


def _let_rnns_train(model: nn.Module) -> None:
    """cuDNN's and MIOpen's RNNs have no backward in eval mode. Training without dropout computes the same."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and type(module) in (nn.RNN, nn.LSTM, nn.GRU) and not module.training:
            module.training, module.dropout = True, 0.0


def _arguments(model: nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple is spread and a mapping gives keywords, unless the model takes them whole. A list is one argument."""
    ways: list[tuple[tuple[Any, ...], dict[str, Any]]] = [((batch,), {})]
    if isinstance(batch, Mapping):
        ways.insert(0, ((), dict(batch)))
    elif type(batch) is tuple:
        ways.insert(0, (batch, {}))
    elif isinstance(batch, list | tuple):
        ways.append((tuple(batch), {}))
    for args, kwargs in ways:
        with contextlib.suppress(TypeError, ValueError):
            inspect.signature(model.forward).bind(*args, **kwargs)
            return args, kwargs
    return ways[0]
