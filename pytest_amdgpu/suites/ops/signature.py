"""Names a case's arguments, from the op's Python signature or its aten schemas."""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.suites.ops.case import Case, Operand

REQUIRED = inspect.Parameter.empty
_FACTORY_KEYWORDS = {"device", "dtype", "layout", "requires_grad", "out"}


@dataclass(frozen=True)
class Parameter:
    """One parameter of an op, which can be read from a case or set in one."""

    name: str
    type: str
    """As aten writes it, such as `Optional[Tensor]`; "" if only Python describes the op."""
    default: Any
    position: int | None

    def value_in(self, case: Case) -> Any:
        if self.position is not None and self.position < len(case.args):
            return case.args[self.position]
        return case.kwargs.get(self.name, self.default)

    def set_in(self, case: Case, value: Any) -> Case:
        if self.position is not None and self.position < len(case.args):
            return replace(case, args=(*case.args[: self.position], value, *case.args[self.position + 1 :]))
        return replace(case, kwargs={**case.kwargs, self.name: value})


class Signatures:
    """Holds all of an op's signatures, and finds the one that a case fits."""

    def __init__(self, function: Callable[..., Any], public_name: str, aten_name: str) -> None:
        self._candidates = [*_python_signature(function, public_name), *_aten_signatures(public_name, aten_name)]
        self._by_types: dict[tuple[Any, ...], dict[str, Parameter]] = {}

    def parameters(self, case: Case) -> Mapping[str, Parameter]:
        """The parameters of the first signature that fits; none if none does."""
        types = (*map(type, case.args), *case.kwargs, *map(type, case.kwargs.values()))  # all that decides a fit
        if types not in self._by_types:
            fitting = next((candidate for candidate in self._candidates if _fits(candidate, case)), [])
            self._by_types[types] = {parameter.name: parameter for parameter in fitting}
        return self._by_types[types]

    def arguments(self, case: Case) -> dict[str, Any]:
        """The arguments other than tensors, by name, with defaults filled in."""
        named = {name: parameter.value_in(case) for name, parameter in self.parameters(case).items()} | case.kwargs
        return {name: value for name, value in named.items() if isinstance(value, int | float | str | None)}


def _fits(parameters: list[Parameter], case: Case) -> bool:
    names = {parameter.name for parameter in parameters}
    if len(case.args) > sum(parameter.position is not None for parameter in parameters):
        return False
    if not case.kwargs.keys() <= names | _FACTORY_KEYWORDS:
        return False
    return all(_accepts(parameter, parameter.value_in(case)) for parameter in parameters)


def _accepts(parameter: Parameter, value: Any) -> bool:
    if value is REQUIRED:
        return False
    if not parameter.type or value is None:
        return True
    if isinstance(value, Operand):
        return "Tensor" in parameter.type
    return isinstance(value, bool) or parameter.type != "bool"


def _python_signature(function: Callable[..., Any], public_name: str) -> Iterator[list[Parameter]]:
    # Max pooling hides its parameters behind a switch on `return_indices`, and the form with indices has them all.
    for name in (public_name, f"{public_name}_with_indices") if public_name else ():
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            function = pkgutil.resolve_name(f"torch.{name}")
    if not inspect.isfunction(function):
        return
    listed = inspect.signature(function).parameters.values()
    if all(item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in listed):
        yield [
            Parameter(item.name, "", item.default, None if item.kind == item.KEYWORD_ONLY else position)
            for position, item in enumerate(listed)
        ]


def _aten_signatures(public_name: str, aten_name: str) -> Iterator[list[Parameter]]:
    for name in dict.fromkeys([public_name.replace(".", "_"), public_name.rpartition(".")[2], aten_name]):
        for schema in torch_private.schemas_of(f"aten::{name}") if name else ():
            arguments = schema.arguments
            # TorchScript registers ops on lists and numbers under the same names.
            is_kernel = torch_private.has_any_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
            if is_kernel and not any(argument.is_out for argument in arguments):
                yield [
                    Parameter(
                        argument.name,
                        str(argument.type),
                        argument.default_value if argument.has_default_value() else REQUIRED,
                        None if argument.kwarg_only else position,
                    )
                    for position, argument in enumerate(arguments)
                ]
