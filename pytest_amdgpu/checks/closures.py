"""Points the hooks and patched methods of a model's copy at that copy. `deepcopy` leaves functions as they are."""

import contextlib
import copy
import types
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

_OPAQUE = (type, types.ModuleType, torch.Tensor)


class Rebinder:
    """Rebuilds the functions that refer to a model, so that they refer to its copy.

    Only what leads back to the model is replaced, so a hook still fills the test's own list.
    """

    def __init__(self, owned: Iterable[Any], memo: dict[int, Any]) -> None:
        """`owned` are the parts of the model that can change, and `memo` is that of its `deepcopy`."""
        self._owned, self._memo = {id(part): part for part in owned}, memo
        self._unfinished: list[types.FunctionType] = []

    def reserve(self, functions: Iterable[types.FunctionType]) -> None:
        """Before the model is copied, gives each function that leads back to it an empty twin."""
        for function in functions:
            self.rebind(function)

    def mend(self, attributes: dict[Any, Any]) -> None:
        """In the copy, replaces the references that `deepcopy` passed on whatever its memo said."""
        for name, value in list(attributes.items()):
            if type(value) is types.MethodType:
                attributes[name] = types.MethodType(self.rebind(value.__func__), value.__self__)
            elif type(value) in (types.BuiltinMethodType, weakref.ref):
                attributes[name] = self.rebind(value)

    def finish(self) -> None:
        """After the model is copied, fills the twins."""
        while self._unfinished:
            function = self._unfinished.pop()
            twin = self._memo[id(function)]
            for old, new in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
                if new is not old:
                    new.cell_contents = self.rebind(old.cell_contents)
            if twin.__globals__ is not function.__globals__:
                twin.__globals__.update(self._rebind_values(_globals_used(function)))
            twin.__defaults__ = self.rebind(function.__defaults__)
            twin.__kwdefaults__ = self.rebind(function.__kwdefaults__)
            vars(twin).update(self._rebind_values(vars(function)))

    def rebind(self, value: Any) -> Any:
        if id(value) in self._memo or id(value) in self._owned:
            return copy.deepcopy(value, self._memo)
        if not self._leads_back(value):
            return value
        if isinstance(value, types.FunctionType):
            self._unfinished.append(value)
            return self._memo.setdefault(id(value), self._empty_twin(value))
        if isinstance(value, types.MethodType):
            return types.MethodType(self.rebind(value.__func__), self.rebind(value.__self__))
        if isinstance(value, types.BuiltinMethodType):
            return getattr(self.rebind(value.__self__), value.__name__)
        if isinstance(value, weakref.ref):
            return weakref.ref(self.rebind(value())) if id(value()) in self._owned else value
        if isinstance(value, partial):
            return partial(self.rebind(value.func), *self.rebind(value.args), **self.rebind(value.keywords))
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.rebind, value))
        return self._rebind_holder(value)

    def _rebind_holder(self, holder: Any) -> Any:
        try:
            twin = self._memo[id(holder)] = copy.copy(holder)
        except Exception:  # if it matters, the dry run notices that the original is reached
            return holder
        if twin is holder:
            return holder
        if isinstance(holder, list):
            twin[:] = map(self.rebind, holder)
        elif isinstance(holder, dict):
            twin.update(self._rebind_values(holder))
        else:
            vars(twin).update(self._rebind_values(vars(holder)))
        self._memo.setdefault(id(self._memo), []).append(holder)  # as `deepcopy` does, so that its id is not reused
        return twin

    def _rebind_values(self, values: dict[Any, Any]) -> dict[Any, Any]:
        return {key: self.rebind(value) for key, value in values.items()}

    def _empty_twin(self, function: types.FunctionType) -> types.FunctionType:
        cells = (types.CellType() if self._leads_back(cell) else cell for cell in function.__closure__ or ())
        names = dict(function.__globals__) if self._leads_back(_globals_used(function)) else function.__globals__
        twin = types.FunctionType(function.__code__, names, function.__name__, None, tuple(cells))
        twin.__module__, twin.__qualname__ = function.__module__, function.__qualname__
        return twin

    def _leads_back(self, start: Any) -> bool:
        """Through one object at most: by way of several, a fixture leads to the whole test run."""
        pending, seen = [(start, False)], {}
        while pending:
            value, is_past_an_object = pending.pop()
            if id(value) in self._owned:
                return True
            if (id(value), is_past_an_object) in seen or issubclass(type(value), _OPAQUE):
                continue
            seen[id(value), is_past_an_object] = value
            if (links := _links(value)) is not None:
                pending += ((link, is_past_an_object) for link in links)
            elif not is_past_an_object and not hasattr(type(value), "__del__"):
                pending += ((link, True) for link in getattr(value, "__dict__", {}).values())
        return False


def _links(value: Any) -> list[Any] | None:
    """What a function or container refers to. None for any other object."""
    kind = type(value)
    if kind is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), _globals_used(value)]
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # not assigned yet
            return [value.cell_contents]
        return []
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [getattr(value, "__func__", None), value.__self__]
    if kind is weakref.ref:
        return [value()]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if issubclass(kind, dict):
        return list(dict.values(value))
    return list(value) if issubclass(kind, list | tuple) else None


def _globals_used(function: types.FunctionType) -> dict[str, Any]:
    """In a script or a notebook, a hook reaches its model by a global name."""
    names = function.__globals__
    if str(names.get("__name__")).partition(".")[0] in ("torch", "pytest_amdgpu"):
        return {}
    return {name: names[name] for name in _names_in(function.__code__) if name in names}


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
