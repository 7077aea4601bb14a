"""Writes a failure as a program that needs only torch and the backend.

Every script has the same frame, and opens its device and spells its values in the same way. It carries the source of
the functions of ours that it calls, so those may use only torch, the standard library and each other.
"""

import base64
import inspect
import math
import re
import textwrap
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.numerics.call import Call, Operand, gradients_of, in_force, lay_out, memory_under, random_memory
from pytest_amdgpu.numerics.policies import OP_TOLERANCES
from pytest_amdgpu.report.folder import SCRIPT_MARK

WITHOUT_SHORTCUTS = (
    "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
)
ALL_WELL = 'print("OK: the fault did not show.")'
_MODULES = (
    "base64 contextlib faulthandler functools importlib inspect math os re sys tempfile time zlib torch torchvision"
)
_IMPORTS = {name: f"import {name}" for name in _MODULES.split()} | {
    "F": "import torch.nn.functional as F",
    "dist": "import torch.distributed as dist",
}
_MOST_LITERAL_ELEMENTS = 400
_MOST_EMBEDDED_BYTES = 2**16


# The frame


def standalone(about: str, imports: Iterable[str], parts: Iterable[Any], helpers: Iterable[Any] = ()) -> str:
    """A program made of `parts`, each of which is source text or a function.

    Those of `helpers` that it calls are put first, and the common modules that it uses are imported.
    """
    sources = [(part if isinstance(part, str) else inspect.getsource(part)).strip() for part in parts]
    code = "\n\n\n".join(filter(None, [*_sources_of_called("\n".join(sources), helpers), *sources]))
    used = {"torch", *re.findall(r"(?<![\w.])(\w+)\.[a-zA-Z_]", code)}
    head = [
        f"{SCRIPT_MARK}, on torch {torch.__version__}. It fails while the fault is there.",
        *(f"# {line}" for line in about.splitlines()),
        "from __future__ import annotations",
        "",
        *dict.fromkeys([*(line for name, line in _IMPORTS.items() if name in used), *imports]),
    ]
    return "\n".join(head) + f"\n\n\n{code}\n"


def on_device(
    about: str,
    backend: Backend,
    parts: Iterable[Any],
    check: Iterable[str],
    helpers: Iterable[Any] = (),
    importable: bool = False,
) -> str:
    """A program that defines `parts`, opens the backend's device as `device`, and runs the statements of `check`.

    It must be `importable` if it may start processes, since those import it.
    """
    imports, device = backend.source()
    settings = ("torch.cuda.set_device(device)", *WITHOUT_SHORTCUTS) if backend.device.type == "cuda" else ()
    main = [f"device = {device}", *settings, *check, ALL_WELL]
    if importable:
        main = ['if __name__ == "__main__":', *indented(main)]
    return standalone(about, imports, [*parts, "\n".join(main)], helpers)


def _sources_of_called(code: str, helpers: Iterable[Any]) -> list[str]:
    """The source of the helpers that the code calls, and of the functions of ours that those call."""
    sources: dict[str, str] = {}

    def add(text: str, candidates: Iterable[Any]) -> None:
        for function in filter(is_ours, candidates):
            name = function.__name__
            if name not in sources and re.search(rf"(?<![\w.]){name}\(", text):
                sources[name] = inspect.getsource(function).strip()
                add(sources[name], list(inspect.unwrap(function).__globals__.values()))

    add(code, helpers)
    return list(sources.values())


def is_ours(candidate: object) -> bool:
    """Whether this is a function of this package, whose source a script has to carry."""
    return inspect.isfunction(candidate) and candidate.__module__.startswith("pytest_amdgpu.")


# Values as source


class Source(str):
    """An expression, which `literal` writes as it is."""

    def __repr__(self) -> str:
        return str(self)


def literal(value: Any, name_of: Callable[[Any], str] | None = None) -> str:
    """An expression for a value. `name_of` is asked first, and gives "" for what it has no name for."""
    if name_of and (name := name_of(value)):
        return name
    if isinstance(value, torch.Tensor):
        return _tensor_literal(value.detach())
    if isinstance(value, torch.device):
        return "device"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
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


def _tensor_literal(tensor: torch.Tensor) -> str:
    if tensor.layout != torch.strided:
        return f"{_tensor_literal(tensor.to_dense())}.to_sparse(layout={tensor.layout})"
    if tensor.numel() == 0:
        return f"torch.zeros({tuple(tensor.shape)}, dtype={tensor.dtype})"
    if tensor.numel() <= _MOST_LITERAL_ELEMENTS and not tensor.is_complex():
        return f"torch.tensor({literal(tensor.tolist())}, dtype={tensor.dtype})"
    packed = base64.b85encode(zlib.compress(bytes(tensor.contiguous().reshape(-1).view(torch.uint8).tolist())))
    data = f"bytearray(zlib.decompress(base64.b85decode({packed!r})))"
    return f"torch.frombuffer({data}, dtype={tensor.dtype}).reshape({tuple(tensor.shape)})"


def argument_list(args: Any, kwargs: dict[str, Any], name_of: Callable[[Any], str] | None = None) -> list[str]:
    """Writes each of a call's arguments as Python source."""
    return [*(literal(arg, name_of) for arg in args), *(f"{key}={literal(v, name_of)}" for key, v in kwargs.items())]


def indented(lines: Iterable[str]) -> list[str]:
    """Moves lines of source one level in."""
    return [textwrap.indent(line, "    ") for line in lines]


# What scripts call


def flatten(value: Any) -> list[Any]:
    """Lists the leaves of nested tuples and lists."""
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, tuple | list) else [value]


def host(value: Any) -> torch.Tensor:
    """Makes a dense tensor on the CPU of any result."""
    return torch.as_tensor(value).detach().cpu().to_dense().resolve_conj()


def assert_close(name: str, actual: torch.Tensor, expected: torch.Tensor, limit: float, element_limit: float) -> None:
    """The limits are shares of the expected norm and of the largest expected element. Integers must be equal."""
    assert actual.shape == expected.shape, f"The {name} has shape {list(actual.shape)}, not {list(expected.shape)}."
    if not (expected.is_floating_point() or expected.is_complex()):
        assert torch.equal(actual, expected), f"{int((actual != expected).sum())} elements of the {name} are wrong."
        return
    actual, expected = (torch.view_as_real(x).double() if x.is_complex() else x.double() for x in (actual, expected))
    finite = actual.isfinite() & expected.isfinite()
    wrong = int((~(finite | (actual == expected) | actual.isnan() & expected.isnan())).sum())
    assert not wrong, f"{wrong} elements of the {name} are not finite, or not the CPU's NaN or infinity."
    errors, expected = (actual - expected)[finite].abs(), expected[finite].abs()
    if errors.any():
        share = errors.norm() / expected.norm()
        assert share <= limit, f"The {name} is {share:.2%} off."
        assert errors.max() <= element_limit * expected.max(), f"An element of the {name} is off by {errors.max():.3g}."


def on_the_cpu(run: Callable[[str], dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """The CPU's results, or none if it has no such kernel. Values that it refuses are never sent to the device."""
    try:
        return run("cpu")
    except Exception as error:
        lacks_it = re.search(r"not (yet )?(implemented|supported)|unsupported|only support|dtype", str(error), re.I)
        if isinstance(error, IndexError) or not (lacks_it or isinstance(error, NotImplementedError)):
            raise SystemExit(f"Not run on the device, since the CPU refuses these arguments: {error}") from None
        print(f"Nothing is compared, since the CPU can't make this call: {str(error)[:200]}")
        return {}


# The script of one call

_TOLERANCE_MARGIN, _ELEMENT_MARGIN = 2, 3
"""The CPU rounds too, in the same dtype; and one element among many strays further than the norm."""
_NO_FIXED_VALUES = re.compile(r"empty|^(resize|resize_as|set)_$|^mode$|svd|eig|qr|ldl_factor|linalg_lu|lstsq")
"""Ops whose results are uninitialised, or right in several ways."""
_NEEDS_A_GOOD_MATRIX = re.compile(r"cholesky|inv_ex|inverse|pinv|solve|det$")
"""A random one may be nearly singular, or not positive definite."""
_COMPARING = """\
for name, wanted in expected.items():
    assert name in actual, f"The {{name}} is missing."
    found = actual[name]
    assert found.dtype == wanted.dtype, f"The {{name}} is {{found.dtype}}, not {{wanted.dtype}}."
    assert found.shape == wanted.shape, f"The {{name}} has shape {{list(found.shape)}}, not {{list(wanted.shape)}}."
    if name in {unchanged}:
        assert_close(name + " after the call", found, wanted, 0, 0)"""


def script_for(
    call: Call,
    backend: Backend,
    values: Sequence[torch.Tensor | None] | None = None,
    compares: bool = True,
    seed: int = 0,
) -> str:
    """A program that repeats one call, and fails while it raises, dies or, with `compares`, differs from the CPU.

    `values` are CPU tensors for `call.operands`, as they were before the call. Small ones are embedded, and the others
    are replaced by seeded random ones. Raises NotRepeatable if an argument can't be made again.
    """
    operands = call.operands
    given = [*(values or ()), *[None] * len(operands)][: len(operands)]
    embedded = [_embedded(x, value) for x, value in zip(operands, given, strict=True)]
    inputs, body = [], []
    for n, (_, spec, low, high) in enumerate(operands):
        low, high = _range_of(given[n]) or (low, high)
        made_up = f"random_memory({spec.span}, torch.{spec.dtype}, {low}, {high}, {seed * 1000 + n})"
        inputs.append(f"data{n} = {embedded[n] or made_up}")
        where = '"cpu"' if spec.on_host else "device"
        body.append(f"x{n} = lay_out(data{n}, {spec.shape}, {spec.strides}, {spec.offset}, {where})")
    arguments = call.filled([Source(f"x{n}") for n in range(len(operands))], Source("device"), "cpu")
    calling = [f"result = torch.ops.{'.'.join(call.path)}({', '.join(argument_list(*arguments))})"]
    if backward := call.backward:
        body += [f"x{n} = x{n}.detach().requires_grad_()" for n in backward.wanted]
        wanted = ", ".join(f"x{n}" for n in backward.wanted)
        upstream = f"x{len(operands) - 1}" if backward.upstream else None
        calling.append(f"gradients = gradients_of(result, [{wanted}], {upstream})")
    body += [f"with in_force({call.settings}):", *indented(calling)] if call.settings else calling

    # A forward op's later results are indices that may tie, or a backend's own notes for its backward op.
    only_first = len(call.op._schema.returns) > 1 and "backward" not in call.name
    labels = [f"argument {n} ({operand.name})" for n, operand in enumerate(operands)]
    body += [
        "outputs = [None if y is None else host(y) for y in flatten(result)]",
        f'found = {{f"output {{n}}": y for n, y in enumerate(outputs{"[:1]" * only_first}) if y is not None}}',
        *(f"found[{label!r}] = host(x{n})" for n, label in enumerate(labels)),
    ]
    for place, n in enumerate(backward.wanted if backward else ()):
        body += [
            f"if gradients[{place}] is not None:",
            f"    found['gradient of {labels[n]}'] = host(gradients[{place}])",
        ]
    body.append("return found")
    check = ["expected = on_the_cpu(run)", "actual = run(device)"]
    if compares:
        written = {a.name for a in call.op._schema.arguments if a.alias_info and a.alias_info.is_write}
        written |= {"running_mean", "running_var", "noise"}  # which not every schema admits
        unchanged = [label for label, x in zip(labels, operands, strict=True) if x.name not in written]
        check.append(_COMPARING.format(unchanged=unchanged))
        if _has_fixed_values(call, [x for x, source in zip(operands, embedded, strict=True) if not source]):
            check.append(_value_check(call))
    parts = ["\n".join(inputs), "\n".join(["def run(device):", *indented(body)])]
    helpers = [random_memory, lay_out, gradients_of, in_force, flatten, host, assert_close, on_the_cpu]
    return on_device(str(call), backend, parts, check, helpers)


def _embedded(operand: Operand, value: torch.Tensor | None) -> str:
    """An expression for the memory under the operand, or "" if its values are unknown or too many."""
    spec = operand.spec
    if value is None or max(spec.span, value.numel()) * value.element_size() > _MOST_EMBEDDED_BYTES:
        return ""
    return literal(memory_under(spec, value))


def _range_of(value: torch.Tensor | None) -> tuple[float, float] | None:
    """Made-up floats keep to the range of the real ones, whose magnitude may be what sets the bug off."""
    if value is None or not value.is_floating_point() or not value.numel():
        return None
    low, high = map(float, value.detach().float().nan_to_num(0, 0, 0).clamp(-1e38, 1e38).aminmax())
    return low, high


def _has_fixed_values(call: Call, made_up: list[Operand]) -> bool:
    """Whether every sound device gives the same values. Made-up indices repeat, so writes through them race."""
    named = call.named
    is_random = torch.Tag.nondeterministic_seeded in call.op.tags and _may_draw(call)
    has_repeats = any(x.high == 0 and x.spec.dtype != "bool" and math.prod(x.spec.shape) > 1 for x in made_up)
    is_unordered = str(named.get("sorted")) == "False"
    is_ill_conditioned = bool(made_up and _NEEDS_A_GOOD_MATRIX.search(call.name))
    return not (is_random or has_repeats or is_unordered or is_ill_conditioned or _NO_FIXED_VALUES.search(call.path[1]))


def _may_draw(call: Call) -> bool:
    """Attention and recurrent layers are random only with dropout."""
    takes_dropout = any(argument.name in ("dropout_p", "dropout") for argument in call.op._schema.arguments)
    named = call.named
    return not takes_dropout or str(named.get("dropout_p", named.get("dropout", 0))) not in ("0", "0.0")


def _value_check(call: Call) -> str:
    limits = {dtype: _TOLERANCE_MARGIN * limit for dtype, limit in OP_TOLERANCES.items()}
    least = max((limits.get(getattr(torch, x.spec.dtype), 0) for x in call.operands), default=0)
    return (
        f"    limit = max({least}, {limits}.get(wanted.dtype, {limits[torch.float32]}))\n"
        f"    assert_close(name, found, wanted, limit, {_ELEMENT_MARGIN} * limit)"
    )
