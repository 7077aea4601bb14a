"""Writes a failing case of the ops suite as a script: its operands, its call, and the quantity that was wrong."""

import contextlib
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base import sample_data
from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.numerics.scripts import argument_list, flatten, host, indented, is_ours, literal, on_device
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.suites.ops import gradients, randomness, traits
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import (
    CPU,
    afterwards_name,
    gradient_name,
    invariant_arguments,
    operand_name,
    place,
    surroundings_name,
)
from pytest_amdgpu.suites.ops.verdict import Mismatch


def form(value: Any) -> object:
    """Returns a tensor's dtype and shape, or the type of anything else."""
    return (value.dtype, tuple(value.shape)) if isinstance(value, torch.Tensor) else type(value)


def element(tensor: torch.Tensor, index: tuple[int, ...]) -> Any:
    """Reads one number of a tensor, in which a complex one counts as two."""
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor)[index].item()


def write(entry: Entry, case: Case, mismatch: Mismatch | None, backend: Backend) -> str:
    """Returns a script that repeats a case, and fails for as long as the bug is there.

    With no mismatch, the script only has to get through the call: the fault was an exception or a death.
    """
    calling = _call_lines(entry.as_tested, case)
    if entry.on_device:
        calling = ["if device is CPU:", *indented(_call_lines(entry, case)), "else:", *indented(calling)]
    body = [*_operand_lines(case), *_in_mode(case, calling), *_result_lines(entry, case, mismatch)]
    inputs = [f"data{n} = {x.recipe or literal(x.base)}" for n, x in enumerate(case.operands)]
    parts = ["\n".join(['CPU = torch.device("cpu")', *inputs]), "\n".join(["def run(device):", *indented(body)])]
    about = "\n".join([case.describe(entry.name), *(mismatch.detail.splitlines()[:1] if mismatch else [])])
    helpers = [
        *(flatten, host, form, element),
        *(sample_data.uniform, sample_data.lone, sample_data.cycled, sample_data.weights),
        *(gradients.through, gradients.upstream_for, randomness.seeding_problem, randomness.distribution_problem),
        *(entry.function, entry.on_device, entry.invariants.outputs, entry.invariants.gradient),
    ]
    return on_device(about, backend, parts, _check_lines(mismatch), helpers)


def _operand_lines(case: Case) -> list[str]:
    lines = []
    for n, operand in enumerate(case.operands):
        copy = f"data{n}.clone()" if operand.on_host else f"data{n}.to(device, copy=True)"
        if operand.views:
            lines.append(f"base{n} = {copy}")
            copy = _view_source(f"base{n}", operand)
        lines.append(f"x{n} = {copy}.detach().requires_grad_()" if operand.requires_grad else f"x{n} = {copy}")
    return lines


def _in_mode(case: Case, lines: list[str]) -> list[str]:
    return [f"with torch.{case.mode}():", *indented(lines)] if case.mode else lines


def _result_lines(entry: Entry, case: Case, mismatch: Mismatch | None) -> list[str]:
    """Statements that return the quantity that was wrong."""
    lines = ["outputs = flatten(result)[:1]" if traits.first_output_only(entry.name) else "outputs = flatten(result)"]
    first = _view_source("data0", case.operands[0]) if case.operands else "torch.zeros(())"
    quantities = entry.invariants.outputs
    invariants = (
        f"{quantities.__name__}(out, {first}, {literal(invariant_arguments(entry, case))})" if quantities else ""
    )
    if case.form == "write_through":
        lines.append("outputs[0].copy_(torch.zeros(outputs[0].shape, dtype=outputs[0].dtype))")
    inputs = [f"x{n}" for n, operand in enumerate(case.operands) if operand.requires_grad]
    if case.backward:
        lines += _backward_lines(case, inputs, invariants if entry.invariants.differentiate else "")
    if mismatch is None:
        return [*lines, f"return [host(y) for y in {'grads' if case.backward else 'outputs'} if y is not None]"]
    name = mismatch.quantity
    for n, operand in enumerate(case.operands):
        if name == afterwards_name(case, operand):
            whole_base = mismatch.check == "untouched" and operand.views
            return [*lines, f"return host({'base' if whole_base else 'x'}{n})"]
        if name == surroundings_name(case, operand):
            around = _view_source("around", operand)
            return [*lines, f"around = host(base{n}).clone()", f"{around}.zero_()", "return around"]
        if name == gradient_name(case, operand):
            grad = f"host(grads[{inputs.index(f'x{n}')}])"
            if entry.invariants.gradient and n == 0 and mismatch.check != "form":
                grad = f"{entry.invariants.gradient.__name__}({grad}, [host(outputs[0])], {first}, host(upstream[0]))"
            return [*lines, f"return {grad}"]
    if mismatch.check == "form":
        return [*lines, "return [(form(y), getattr(y, 'device', device).type == device.type) for y in outputs]"]
    if invariants:
        return [*lines, "out = [host(y) for y in outputs]", f"return {invariants}[{name!r}]"]
    return [*lines, f"return host(outputs{name.removeprefix('output') or '[0]'})"]


def _backward_lines(case: Case, inputs: list[str], invariants: str) -> list[str]:
    values = "[weights(y.shape, n) for n, y in enumerate(outputs)]"
    return [
        *([f"values = through(lambda out: {invariants}, outputs)"] if invariants else []),
        "outputs = [y for y in outputs if getattr(y, 'requires_grad', False)]",
        *([] if invariants else [f"values = {values}"]),
        f"upstream = [upstream_for(y, v, {case.upstream!r}) for y, v in zip(outputs, values)]",
        f"inputs = [{', '.join(inputs)}]",
        "grads = torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)",
        "grads = [torch.zeros(x.shape, dtype=x.dtype) if g is None else g for x, g in zip(inputs, grads)]",
    ]


def _check_lines(mismatch: Mismatch | None) -> list[str]:
    if mismatch and mismatch.check == "random":
        draws = "lambda: run(CPU), lambda: run(device)"
        seeding = mismatch.cause is Cause.WRONG_SEEDING
        check = f"seeding_problem({draws})" if seeding else f"distribution_problem({draws}, {mismatch.slack:.3g})"
        return [f"problem = {check}", "assert not problem, problem"]
    lines = ["expected = run(CPU)", 'print("CPU:   ", expected, flush=True)']
    lines += ["actual = run(device)", 'print("device:", actual)']
    if mismatch is None:
        return lines
    if mismatch.check == "form" and mismatch.quantity.startswith("output"):
        return [*lines, 'assert actual == expected, "wrong dtype, shape or device"']
    lines.append('assert form(actual) == form(expected), "wrong dtype or shape"')
    if difference := mismatch.difference:
        # The verdict was against float64. The CPU's own error in this dtype is at most a quarter of what is allowed.
        allowed = f"{difference.allowed * 0.75:.3g}"
        lines += [
            f"want, got = element(expected, {difference.index}), element(actual, {difference.index})",
            f"close = got == want or abs(got - want) <= {allowed} or (got != got and want != want)",
            f'assert close, f"at {list(difference.index)}: expected {{want}}, got {{got}}"',
        ]
    return lines


# The call itself


def _view_source(name: str, operand: Operand) -> str:
    return name + "".join(_method_call(method, list(map(literal, arguments))) for method, arguments in operand.views)


def _call_lines(entry: Entry, case: Case) -> list[str]:
    """Statements that leave the op's result in `result`."""
    function = entry.inplace if case.form == "inplace" else entry.function
    assert function
    if name := _callable_name(entry, function):
        arguments = argument_list(
            case.args, case.kwargs, lambda x: operand_name(case, x) if isinstance(x, Operand) else ""
        )
        return [f"result = {_call(name, arguments)}"]
    # OpInfo wraps many ops in lambdas. Running one shows which of torch's own functions it calls.
    placed = place(replace(case, mode=""), CPU)
    with _Recorder({id(tensor): operand_name(case, x) for x, tensor in placed.tensors.items()}) as recorder:
        result = function(*placed.args, **placed.kwargs)
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves(result))
    return [*recorder.lines, f"result = {literal(result, recorder.name_of) if has_tensors else recorder.last_call}"]


def _callable_name(entry: Entry, function: Callable[..., Any]) -> str:
    if is_ours(function):
        return function.__name__
    for name in (f"torch.{entry.public_name}", entry.name):
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(name) is function:
                return name
    return ""


def _method_call(method: str, arguments: list[str]) -> str:
    return f"[{arguments[0]}]" if method == "__getitem__" else f".{method}({', '.join(arguments)})"


def _call(name: str, arguments: list[str]) -> str:
    if name.endswith(".__get__"):
        return f"{arguments[0]}.{name.split('.')[-2]}"
    if name.startswith("torch.Tensor."):
        return arguments[0] + _method_call(name.removeprefix("torch.Tensor."), arguments[1:])
    if "." in name and not name.startswith("torch"):
        name = f"torch.ops.{name}"
    return f"{name}({', '.join(arguments)})"


class _Recorder(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.last_call = "None"
        self._names = names
        self._alive: list[Any] = []  # an id is only unique while its object lives

    def name_of(self, value: Any) -> str:
        return self._names.get(id(value), "")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = resolve_name(func) or f"torch.{func.__name__}"
        self.last_call = _call(name, argument_list(args, kwargs or {}, self.name_of))
        result = func(*args, **(kwargs or {}))
        self._alive.append(result)
        variable = f"t{len(self.lines)}"
        parts = enumerate(result) if isinstance(result, tuple | list) else ()
        found = {f"{variable}[{number}]": part for number, part in parts} | {variable: result}
        tensors = {id(value): text for text, value in found.items() if isinstance(value, torch.Tensor)}
        if tensors or name.endswith("__setitem__"):
            self.lines.append(f"{variable} = {self.last_call}")
            self._names.update(tensors)
        return result
