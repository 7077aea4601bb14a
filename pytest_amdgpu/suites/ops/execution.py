"""Runs a case on one device, and brings everything that it did back to the CPU."""

import contextlib
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.sample_data import weights
from pytest_amdgpu.base.trees import leaves, map_leaves
from pytest_amdgpu.numerics.compare import identical
from pytest_amdgpu.suites.ops import gradients, traits
from pytest_amdgpu.suites.ops.case import DEVICE, Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry

CPU = torch.device("cpu")
Jitter = Callable[[torch.Tensor], torch.Tensor]
Watch = Callable[[], AbstractContextManager[Any]]
_P = ParamSpec("_P")
_T = TypeVar("_T")

_MODES: dict[str, Watch] = {
    "": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}
_WIDE = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    **dict.fromkeys((torch.complex32, torch.complex64), torch.complex128),
}
_weights = lru_cache(maxsize=4)(weights)  # each run of a case needs the same ones


class NothingToDifferentiate(Exception):
    """Raised for a backward case that has no gradient to compute."""


class Form(NamedTuple):
    """A result's dtype and shape, and its device if that is the wrong one."""

    kind: str
    """A tensor's dtype, or the type of anything else."""
    shape: tuple[int, ...] | None = None
    misplaced_on: str = ""

    def __str__(self) -> str:
        tensor = self.kind if self.shape is None else f"{self.kind}{list(self.shape)}"
        return f"{tensor} on {self.misplaced_on}" if self.misplaced_on else tensor


@dataclass
class Observation:
    """All that one run of a case produced or changed, on the CPU and by name."""

    forms: dict[str, Form] = field(default_factory=dict)
    """The dtype and shape of each raw result. They are checked before any value is."""
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    """The results, or their invariants, and the operands that the op is meant to change."""
    untouched: dict[str, torch.Tensor] = field(default_factory=dict)
    """The other operands, and the memory around views."""
    changed: set[str] = field(default_factory=set)
    dtypes: set[torch.dtype] = field(default_factory=set)
    invalid: str = ""
    """Why the results have no invariants, such as an index that is out of range."""


@dataclass(frozen=True)
class Placed:
    """A case's operands on a device."""

    bases: dict[Operand, torch.Tensor]
    tensors: dict[Operand, torch.Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def operand_name(case: Case, operand: Operand) -> str:
    """Names an input as messages and scripts do: `x0`, `x1` and so on."""
    return f"x{case.operands.index(operand)}"


def afterwards_name(case: Case, operand: Operand) -> str:
    """Names the values that an input has after the call."""
    return f"{operand_name(case, operand)} afterwards"


def surroundings_name(case: Case, operand: Operand) -> str:
    """Names the part of an input's storage that lies outside its view."""
    return f"the memory around {operand_name(case, operand)}"


def gradient_name(case: Case, operand: Operand) -> str:
    """Names an input's gradient in observations and messages."""
    return f"the gradient of {operand_name(case, operand)}"


def invariant_arguments(entry: Entry, case: Case) -> dict[str, Any]:
    """Returns the arguments that an op's invariants depend on, such as `dim`."""
    pool = re.search(r"pool(\d)d", entry.name)
    return {"spatial_dims": int(pool[1])} if pool else entry.signatures.arguments(case)


def place(case: Case, device: torch.device, wide: bool = False, jitter: Jitter | None = None) -> Placed:
    """Builds a case's arguments on a device. `wide` and `jitter` are for the reference runs."""
    bases, tensors = {}, {}
    for operand in case.operands:
        base = operand.base.to(_WIDE.get(operand.base.dtype, operand.base.dtype)) if wide else operand.base
        base = jitter(base) if jitter else base
        bases[operand] = base.to(CPU if operand.on_host else device, copy=True)
        tensor = operand.view_of(bases[operand])
        tensors[operand] = tensor.detach().requires_grad_() if operand.requires_grad else tensor

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Operand):
            return tensors[leaf]
        if wide and isinstance(leaf, torch.dtype):
            return _WIDE.get(leaf, leaf)
        return device if leaf is DEVICE else leaf

    return Placed(bases, tensors, map_leaves(argument, case.args), map_leaves(argument, case.kwargs))


def _on_torchs_own_kernels(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """oneDNN and NNPACK serve only some processors, and take shapes that the op rules out, some past their memory."""

    @wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        had_onednn, had_nnpack = torch_private.uses_onednn(), torch_private.uses_nnpack()
        torch_private.use_onednn(False)
        torch_private.use_nnpack(False)
        try:
            return function(*args, **kwargs)
        finally:
            torch_private.use_onednn(had_onednn)
            torch_private.use_nnpack(had_nnpack)

    return run


@_on_torchs_own_kernels
def call(entry: Entry, case: Case, placed: Placed) -> list[Any]:
    """Runs the op on placed arguments, in the case's form and autograd mode, and lists its results."""
    function = entry.inplace if case.form == "inplace" else entry.function
    assert function
    with _MODES[case.mode]():
        results = list(leaves(function(*placed.args, **placed.kwargs)))
    return results[:1] if traits.first_output_only(entry.name) else results


@_on_torchs_own_kernels
def observe(
    entry: Entry,
    case: Case,
    device: torch.device,
    *,
    wide: bool = False,
    jitter: Jitter | None = None,
    watch: Watch = contextlib.nullcontext,
    within: AbstractContextManager[Any] | None = None,
    changed: set[str] | None = None,
    values_only: bool = False,
) -> Observation:
    """Runs a case on a device, and returns its results, its gradients and its effects on its inputs.

    `watch` surrounds the phase under test, `within` both phases. `changed` names what the CPU changed.
    """
    if within:
        watch = partial(_given, within)
    # Jitter would break the ties, and cross the steps, that an exact op has to get right.
    placed = place(case, device, wide, None if entry.listing.exact else jitter)
    with contextlib.nullcontext() if case.backward and not within else watch():
        results = call(entry, case, placed)
    seen = Observation(dtypes={result.dtype for result in results if isinstance(result, torch.Tensor)})
    if case.backward:
        _observe_gradients(entry, case, placed, results, seen, jitter, watch)
    elif case.form == "write_through":
        results[0].copy_(torch.zeros(results[0].shape, dtype=results[0].dtype))
    else:
        _observe_outputs(entry, case, results, device, seen)
    if changed or not values_only:
        _observe_operands(entry, case, placed, seen, changed)
    return seen


def _given(manager: AbstractContextManager[Any]) -> AbstractContextManager[Any]:
    return manager


def _to_host(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    host = (value.detach() if value.requires_grad else value).cpu()
    return host.to_dense() if host.layout != torch.strided else host.resolve_conj()


def _form(value: Any, device: torch.device | None = None) -> Form:
    if not isinstance(value, torch.Tensor):
        return Form(type(value).__name__)
    is_misplaced = device and value.device.type != device.type
    return Form(short_name(value.dtype), tuple(value.shape), value.device.type if is_misplaced else "")


def output_forms(results: list[Any], device: torch.device) -> dict[str, Form]:
    """Returns the dtype and the shape of each result, by name."""
    names = ["output"] if len(results) == 1 else [f"output[{number}]" for number in range(len(results))]
    return {name: _form(result, device) for name, result in zip(names, results, strict=True)}


def _observe_outputs(entry: Entry, case: Case, results: list[Any], device: torch.device, seen: Observation) -> None:
    forms = output_forms(results, device)
    seen.forms.update(forms)
    outputs = {name: _to_host(result) for name, result in zip(forms, results, strict=True) if result is not None}
    if entry.invariants.outputs is None:
        seen.values.update(outputs)
        return
    first = case.operands[0].value if case.operands else torch.zeros(())
    try:
        seen.values.update(entry.invariants.outputs(list(outputs.values()), first, invariant_arguments(entry, case)))
    except (RuntimeError, IndexError, ValueError) as error:
        seen.invalid = str(error)


def _observe_gradients(
    entry: Entry, case: Case, placed: Placed, results: list[Any], seen: Observation, jitter: Jitter | None, watch: Watch
) -> None:
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    outputs = [tensor for tensor in tensors if tensor.requires_grad]
    inputs = [operand for operand in case.operands if operand.requires_grad]
    if not outputs or not inputs:
        raise NothingToDifferentiate("no output requires a gradient")
    form, first = entry.invariants, case.operands[0]
    if form.differentiate and (quantities := form.outputs):
        arguments = invariant_arguments(entry, case)
        values = gradients.through(lambda host: quantities(host, first.value, arguments), tensors)
    else:
        values = [_weights(output.shape, number) for number, output in enumerate(outputs)]
    if jitter:
        values = [jitter(value.to(_WIDE.get(value.dtype, value.dtype))) for value in values]
    upstream = [gradients.upstream_for(*pair, case.upstream) for pair in zip(outputs, values, strict=True)]
    with watch():
        grads = torch.autograd.grad(outputs, [placed.tensors[x] for x in inputs], upstream, allow_unused=True)
    for operand, grad in zip(inputs, grads, strict=True):
        # No gradient and a gradient of zeros mean the same, and backends differ in which they give.
        host = torch.zeros_like(operand.value, dtype=placed.bases[operand].dtype) if grad is None else _to_host(grad)
        name = gradient_name(case, operand)
        seen.forms[name] = _form(host)
        if form.gradient and operand is first and host.shape == first.value.shape:
            host = form.gradient(host, [_to_host(output) for output in outputs], first.value, _to_host(upstream[0]))
        seen.values[name] = host


def _may_be_written(entry: Entry, case: Case, placed: Placed) -> set[Operand]:
    """Not only those whose bits change on the CPU: a write may round back to the old value by luck."""
    written = [case.kwargs.get("out"), case.args[0] if case.form == "inplace" else None]
    written += [operand for operand, tensor in placed.tensors.items() if tensor._version]
    if entry.listing.category == "normalisation":  # their schemas and version counters keep quiet about it
        parameters = entry.signatures.parameters(case).values()
        written += [parameter.value_in(case) for parameter in parameters if parameter.name.startswith("running_")]
    return {leaf for leaf in leaves(written) if isinstance(leaf, Operand)}


def _observe_operands(entry: Entry, case: Case, placed: Placed, seen: Observation, changed: set[str] | None) -> None:
    written = _may_be_written(entry, case, placed) if changed is None else set()
    for operand in case.operands:
        if operand.base.layout != torch.strided:
            continue
        name = afterwards_name(case, operand)
        base = _to_host(placed.bases[operand])
        if changed is None:
            is_changed = operand in written or not identical(base, operand.base.to(base.dtype))
        else:
            is_changed = name in changed
        if not is_changed:
            seen.untouched[name] = base
            continue
        seen.changed.add(name)
        after = _to_host(placed.tensors[operand])
        seen.forms[name] = _form(after)
        seen.values[name] = after
        if operand.views and base.shape == operand.base.shape:
            around = base.clone()
            operand.view_of(around).zero_()
            seen.untouched[surroundings_name(case, operand)] = around
