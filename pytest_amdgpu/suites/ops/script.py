"""Writes a failing case as a program that needs only torch and the backend."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base import sample_data
from pytest_amdgpu.numerics.scripts import ALL_WELL, WITHOUT_SHORTCUTS
from pytest_amdgpu.report.folder import SCRIPT_MARK
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.suites.ops import gradients, randomness, traits
from pytest_amdgpu.suites.ops.call_source import call_lines, literal, tensor_source, view_source
from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import afterwards_name, gradient_name, lawful_arguments, surroundings_name
from pytest_amdgpu.suites.ops.verdict import Mismatch


def flatten(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, tuple | list) else [value]


def host(value: Any) -> torch.Tensor:
    return torch.as_tensor(value).detach().cpu().to_dense().resolve_conj()


def form(value: Any) -> object:
    return (value.dtype, tuple(value.shape)) if isinstance(value, torch.Tensor) else type(value)


def element(tensor: torch.Tensor, index: tuple[int, ...]) -> Any:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor)[index].item()


def write(entry: Entry, case: Case, mismatch: Mismatch | None, backend: Backend) -> str:
    """With no mismatch, the script only has to get through the call: the fault was an exception or a death."""
    calling = call_lines(entry.as_tested, case)
    if entry.on_device:
        calling = ["if device is CPU:", *_indented(call_lines(entry, case)), "else:", *_indented(calling)]
    body = [*_operand_lines(case), *_in_mode(case, calling), *_result_lines(entry, case, mismatch)]
    imports, device = backend.source()
    main = ['CPU = torch.device("cpu")', f"device = {device}"]
    if backend.device.type == "cuda":
        main += WITHOUT_SHORTCUTS
    main += [*_check_lines(mismatch), ALL_WELL]
    inputs = [f"data{n} = {x.recipe or tensor_source(x.base)}" for n, x in enumerate(case.operands)]
    program = ["\n".join(inputs), "def run(device):\n" + textwrap.indent("\n".join(body), "    "), "\n".join(main)]
    helpers = _helper_sources("\n".join(program), entry)
    code = "\n\n\n".join(filter(None, [*helpers, *program]))
    modules = [name for name in ("base64", "math", "zlib", "torch", "torchvision") if re.search(rf"\b{name}\.", code)]
    head = [
        f"{SCRIPT_MARK}, on torch {torch.__version__}. It fails while the fault is there.",
        f"# {case.describe(entry.name)}",
        *([f"# {mismatch.detail.splitlines()[0]}"] if mismatch else []),
        *(["from __future__ import annotations", ""] if helpers else []),
        *dict.fromkeys([*(f"import {name}" for name in (*modules, "torch")), *imports]),
    ]
    return "\n".join(head) + f"\n\n\n{code}\n"


def _operand_lines(case: Case) -> list[str]:
    lines = []
    for n, operand in enumerate(case.operands):
        copy = f"data{n}.clone()" if operand.on_host else f"data{n}.to(device, copy=True)"
        if operand.views:
            lines.append(f"base{n} = {copy}")
            copy = view_source(f"base{n}", operand)
        lines.append(f"x{n} = {copy}.detach().requires_grad_()" if operand.requires_grad else f"x{n} = {copy}")
    return lines


def _in_mode(case: Case, lines: list[str]) -> list[str]:
    return [f"with torch.{case.mode}():", *_indented(lines)] if case.mode else lines


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _result_lines(entry: Entry, case: Case, mismatch: Mismatch | None) -> list[str]:
    """Statements that return the quantity that was wrong."""
    lines = ["outputs = flatten(result)[:1]" if traits.first_output_only(entry.name) else "outputs = flatten(result)"]
    first = view_source("data0", case.operands[0]) if case.operands else "torch.zeros(())"
    quantities = entry.lawful_form.outputs
    lawful = f"{quantities.__name__}(out, {first}, {literal(lawful_arguments(entry, case))})" if quantities else ""
    if case.form == "write_through":
        lines.append("outputs[0].copy_(torch.zeros(outputs[0].shape, dtype=outputs[0].dtype))")
    inputs = [f"x{n}" for n, operand in enumerate(case.operands) if operand.requires_grad]
    if case.backward:
        lines += _backward_lines(case, inputs, lawful if entry.lawful_form.differentiate else "")
    if mismatch is None:
        return [*lines, f"return [host(y) for y in {'grads' if case.backward else 'outputs'} if y is not None]"]
    name = mismatch.quantity
    for n, operand in enumerate(case.operands):
        if name == afterwards_name(case, operand):
            whole_base = mismatch.check == "untouched" and operand.views
            return [*lines, f"return host({'base' if whole_base else 'x'}{n})"]
        if name == surroundings_name(case, operand):
            around = view_source("around", operand)
            return [*lines, f"around = host(base{n}).clone()", f"{around}.zero_()", "return around"]
        if name == gradient_name(case, operand):
            grad = f"host(grads[{inputs.index(f'x{n}')}])"
            if entry.lawful_form.gradient and n == 0 and mismatch.check != "form":
                grad = f"{entry.lawful_form.gradient.__name__}({grad}, [host(outputs[0])], {first}, host(upstream[0]))"
            return [*lines, f"return {grad}"]
    if mismatch.check == "form":
        return [*lines, "return [(form(y), getattr(y, 'device', device).type == device.type) for y in outputs]"]
    if lawful:
        return [*lines, "out = [host(y) for y in outputs]", f"return {lawful}[{name!r}]"]
    return [*lines, f"return host(outputs{name.removeprefix('output') or '[0]'})"]


def _backward_lines(case: Case, inputs: list[str], lawful: str) -> list[str]:
    values = "[weights(y.shape, n) for n, y in enumerate(outputs)]"
    return [
        *([f"values = through(lambda out: {lawful}, outputs)"] if lawful else []),
        "outputs = [y for y in outputs if getattr(y, 'requires_grad', False)]",
        *([] if lawful else [f"values = {values}"]),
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


def _helper_sources(program: str, entry: Entry) -> list[str]:
    """The source of our functions that a program calls, and of those that they call."""
    offered: list[Callable[..., Any] | None] = [
        flatten,
        host,
        form,
        element,
        sample_data.uniform,
        sample_data.lone,
        sample_data.cycled,
        sample_data.weights,
    ]
    offered += [gradients.through, gradients.upstream_for, randomness.seeding_problem, randomness.distribution_problem]
    offered += [entry.function, entry.on_device, entry.lawful_form.outputs, entry.lawful_form.gradient]
    sources: dict[str, str] = {}

    def add(text: str, candidates: list[Any]) -> None:
        for function in filter(_is_ours, candidates):
            name = function.__name__
            if name not in sources and re.search(rf"(?<![\w.]){name}\(", text):
                sources[name] = inspect.getsource(function).strip()
                add(sources[name], list(function.__globals__.values()))

    add(program, offered)
    return list(sources.values())


def _is_ours(candidate: object) -> bool:
    return inspect.isfunction(candidate) and candidate.__module__.startswith("pytest_amdgpu.")
