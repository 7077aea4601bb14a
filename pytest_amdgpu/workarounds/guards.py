"""Puts rules into effect, with a kernel of ours in front of the backend's for each op that has a rule.

Other ops never reach Python. A guard works in every thread, in backward passes and in TorchScript, and lies below
dispatch modes, so the checks judge what the route gives.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload, keep_writes
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.results.outcomes import general_cause
from pytest_amdgpu.workarounds import routes
from pytest_amdgpu.workarounds.matching import Named, matches, operands_of
from pytest_amdgpu.workarounds.rules import ANY_ERROR, Rule

_KEYS = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}
_IMPLICIT = "CompositeImplicitAutograd"
_COMPOSITES = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", _IMPLICIT)
_MOST_REMEMBERED = 4096

Kernel = Callable[[Any, Named], Any]


class _Routing(threading.local):
    ops: tuple[str, ...] = ()
    """Those whose route this thread is in. The route's own calls of them go to the kernel."""


_routing = _Routing()
_guards: dict[str, "_Guard"] = {}


@contextmanager
def applied(rules: Iterable[Rule], device_type: str, on_trial: bool = False) -> Iterator[None]:
    """Puts rules in front of those already in effect.

    A call that a route can't take runs on the CPU, unless the rule is `on_trial`, where that would hide its failure.
    """
    with ExitStack() as removals:
        for rule in reversed(list(rules)):
            for name in rule.ops:
                guard = _guards[name] = _guards.get(name) or _Guard(name, _KEYS.get(device_type, "PrivateUse1"))
                guard.rules = [(rule, on_trial), *guard.rules]
                removals.callback(guard.drop_first_rule)
        yield


def is_composite(name: str) -> bool:
    """Whether the op is made of others above autograd, so that its route decides the backward pass too."""
    return bool(torch_private.has_any_kernel(name) and torch_private.has_kernel(name, _IMPLICIT))


def cause_of(error: BaseException) -> str:
    """An error, as a rule names it."""
    return general_cause(str(error)) or ANY_ERROR


class _Guard:
    def __init__(self, name: str, key: str) -> None:
        self.rules: list[tuple[Rule, bool]] = []
        self._name, self._key = name, torch_private.parse_key(key)
        self._family = name.partition(".")[0].removesuffix("_")
        self._raising: dict[tuple[object, ...], tuple[Rule, bool]] = {}
        self._has_warned = False
        self._registrations = ExitStack()
        library = self._registrations.enter_context(torch_private.scoped_library(name.partition("::")[0], "IMPL"))
        # torch 2.4 can't hand out a kernel that is being replaced, but from BackendSelect it stays within reach.
        if is_composite(name):
            self._override(library, [key, f"Autograd{key}"])
        elif torch_private.has_any_kernel(name) and torch_private.has_kernel(name, "BackendSelect"):
            self._override(library, [key])
        else:
            library.impl(name, self._at_backend_select, "BackendSelect", with_keyset=True)

    @cached_property
    def _op(self) -> OpOverload:
        """Not at once, since a library such as torchvision may define it later."""
        return Call(self._name).op

    def drop_first_rule(self) -> None:
        self.rules = self.rules[1:]
        self._raising.clear()
        if not self.rules:
            del _guards[self._name]
            self._registrations.close()

    # Reaching the backend's kernel

    def _override(self, library: torch.library.Library, keys: list[str]) -> None:
        def kernel(original: Callable[..., Any], keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._handle(lambda args, kwargs: original(keyset, *args, **kwargs), args, kwargs)

        composite = next((key for key in _COMPOSITES if torch_private.has_kernel(self._name, key)), None)
        originals, get_kernel = {}, getattr(torch.library, "get_kernel", None)
        for key in keys:
            if get_kernel and (torch_private.has_kernel(self._name, key) or not composite):
                originals[key] = get_kernel(self._op, key).call_boxed
            elif composite:
                originals[key] = partial(self._generic_kernel, torch_private.parse_key(composite))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being replaced
            for key, original in originals.items():
                options = {"allow_override": True} if get_kernel else {}
                library.impl(self._name, partial(kernel, original), key, with_keyset=True, **options)

    def _generic_kernel(self, key: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._op._op_dk(key, *args, **kwargs)

    def _at_backend_select(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not keyset.has(self._key):
            return self._below(keyset, args, kwargs)
        return self._handle(partial(self._below, keyset), args, kwargs)

    def _below(self, keyset: Any, args: Any, kwargs: Named) -> Any:
        op, keyset = self._op, keyset & _keys_below()
        # The 2 of `x * 2` arrives as a Python number, which `redispatch` refuses.
        numbers = [n for n in self._tensor_positions if n < len(args) and not isinstance(args[n], Tensor)]
        if numbers and torch_private.takes_numbers_as_tensors(op._opname):
            result = op._op_dk(_kernel_key(op, keyset.highestPriorityTypeId()), *args, **kwargs)
        else:
            result = op.redispatch(keyset, *(_with_tensors(args, numbers) if numbers else args), **kwargs)
        return keep_writes(op, args, kwargs, result)

    @cached_property
    def _tensor_positions(self) -> list[int]:
        return [n for n, each in enumerate(self._op._schema.arguments) if str(each.type) == "Tensor"]

    # Choosing

    def _handle(self, kernel: Kernel, args: Any, kwargs: Named) -> Any:
        if self._family in _routing.ops:
            return kernel(args, kwargs)
        rescuers = []
        for entry in self.rules:
            if matches(entry[0].when, self._op, args, kwargs):
                if not entry[0].when.raises:
                    return self._reroute(*entry, args, kwargs)
                rescuers.append(entry)
        if not rescuers:
            return kernel(args, kwargs)
        # A refusal may take as long as compiling a shader, so each is met only once.
        if self._raising and (known := self._raising.get(_signature(args))) in rescuers:
            return self._reroute(*known, args, kwargs)
        try:
            return kernel(args, kwargs)
        except Exception as error:
            causes = () if _lacks_memory(error) else (ANY_ERROR, cause_of(error))
            if not (rescuer := next((entry for entry in rescuers if entry[0].when.raises in causes), None)):
                raise
        result = self._reroute(*rescuer, args, kwargs)
        if len(self._raising) < _MOST_REMEMBERED:
            self._raising[_signature(args)] = rescuer
        return result

    def _reroute(self, rule: Rule, on_trial: bool, args: Any, kwargs: Named) -> Any:
        op, outer = self._op, _routing.ops
        if not torch_private.takes_numbers_as_tensors(op._opname):
            numbers = [n for n in self._tensor_positions if n < len(args) and not isinstance(args[n], Tensor | None)]
            args = _with_tensors(args, numbers)
        _routing.ops = (*outer, self._family)
        try:
            with torch_private.without_autocast():
                try:
                    return routes.take(rule, op, args, kwargs)
                except Exception as error:
                    if on_trial or rule.route == "cpu" or _lacks_memory(error):
                        raise
                result = routes.on_cpu(op, args, kwargs)
        finally:
            _routing.ops = outer
        if not self._has_warned:
            self._has_warned = True
            with suppress(OSError, ValueError):
                what = f"the route `{rule.route}` could not take a call of {self._name}"
                print(f"pytest-amdgpu: {what}. Such calls run on the CPU.", file=sys.stderr)
        return result


@cache
def _keys_below() -> Any:
    keys = torch_private.keys_after(torch_private.parse_key("BackendSelect"))
    return keys.remove(torch_private.parse_key("PythonDispatcher"))  # or torch.compile recurses


@cache
def _kernel_key(op: OpOverload, key: Any) -> Any:
    """`_op_dk` does not fall back on a generic kernel by itself."""
    return next(filter(op.has_kernel_for_dispatch_key, (key, *map(torch_private.parse_key, _COMPOSITES))), key)


def _with_tensors(args: Any, positions: list[int]) -> list[Any]:
    """Beside floats a Python float keeps all its digits, and beside integers it gives the default dtype."""
    beside_floats = any(x.is_floating_point() and x.dim() for x in operands_of(args))
    return [
        torch.tensor(x, dtype=torch.float64 if beside_floats and type(x) is float else None, device="cpu")
        if n in positions and x is not None
        else x
        for n, x in enumerate(args)
    ]


def _signature(args: Any) -> tuple[object, ...]:
    return tuple([(x.dtype, x.shape, x.stride()) for x in operands_of(args)])


def _lacks_memory(error: Exception) -> bool:
    """Programs find their batch size by running out of memory, and the host's may not hold the call either."""
    return "out of memory" in str(error).lower() or "not enough" in str(error).lower()
