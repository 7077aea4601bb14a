"""Writes a case's call as Python source."""

import base64
import contextlib
import inspect
import math
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.suites.ops.case import DEVICE, Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import CPU, operand_name, place

_MOST_LITERAL_ELEMENTS = 400


def literal(value: Any, name_of: Callable[[Any], str] = repr) -> str:
    if isinstance(value, torch.Tensor | Operand):
        return name_of(value)
    if value is DEVICE or isinstance(value, torch.device):
        return "device"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {literal(item, name_of)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(literal(item, name_of) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if type(value).__module__.startswith("torch.nn"):
        return f"torch.nn.{value!r}"
    return repr(value)


def tensor_source(tensor: torch.Tensor) -> str:
    if tensor.layout != torch.strided:
        return f"{tensor_source(tensor.to_dense())}.to_sparse(layout={tensor.layout})"
    if tensor.numel() == 0:
        return f"torch.zeros({tuple(tensor.shape)}, dtype={tensor.dtype})"
    if tensor.numel() <= _MOST_LITERAL_ELEMENTS and not tensor.is_complex():
        return f"torch.tensor({literal(tensor.tolist())}, dtype={tensor.dtype})"
    packed = base64.b85encode(zlib.compress(bytes(tensor.contiguous().reshape(-1).view(torch.uint8).tolist())))
    data = f"bytearray(zlib.decompress(base64.b85decode({packed!r})))"
    return f"torch.frombuffer({data}, dtype={tensor.dtype}).reshape({tuple(tensor.shape)})"


def view_source(name: str, operand: Operand) -> str:
    return name + "".join(_method_call(method, list(map(literal, arguments))) for method, arguments in operand.views)


def call_lines(entry: Entry, case: Case) -> list[str]:
    """Statements that leave the op's result in `result`."""
    function = entry.inplace if case.form == "inplace" else entry.function
    assert function
    if name := _callable_name(entry, function):
        arguments = _arguments(case.args, case.kwargs, lambda operand: operand_name(case, operand))
        return [f"result = {_call(name, arguments)}"]
    # OpInfo wraps many ops in lambdas. Running one shows which of torch's own functions it calls.
    placed = place(replace(case, mode=""), CPU)
    with _Recorder({id(tensor): operand_name(case, x) for x, tensor in placed.tensors.items()}) as recorder:
        result = function(*placed.args, **placed.kwargs)
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves(result))
    return [*recorder.lines, f"result = {literal(result, recorder.name_of) if has_tensors else recorder.last_call}"]


def _callable_name(entry: Entry, function: Callable[..., Any]) -> str:
    if inspect.isfunction(function) and function.__module__.startswith("pytest_amdgpu."):
        return function.__name__
    for name in (f"torch.{entry.public_name}", entry.name):
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(name) is function:
                return name
    return ""


def _arguments(args: Any, kwargs: dict[str, Any], name_of: Callable[[Any], str]) -> list[str]:
    return [*(literal(arg, name_of) for arg in args), *(f"{key}={literal(v, name_of)}" for key, v in kwargs.items())]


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

    def name_of(self, tensor: torch.Tensor) -> str:
        return self._names.get(id(tensor)) or tensor_source(tensor.detach())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = resolve_name(func) or f"torch.{func.__name__}"
        self.last_call = _call(name, _arguments(args, kwargs or {}, self.name_of))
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
