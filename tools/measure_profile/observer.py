"""Notes what each call of an overload does on the real plugin, whose values may be garbage."""

import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
import torch

from pytest_amdgpu.backends.directml import DirectML
from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import leaves, map_leaves
from pytest_amdgpu.numerics.tracing import PlainDispatchMode
from pytest_amdgpu.prediction.composites import run_composite
from pytest_amdgpu.prediction.features import features
from pytest_amdgpu.prediction.profile import Effect, Profile, Rule

Call = tuple[str, frozenset[str]]
_COMPARISONS_OF_A_CALL = 2
_READ_VALUES = ("aten::_local_scalar_dense", "aten::equal")
_CPU_TWINS = {torch.ops.aten.convolution_overrideable.default: torch.ops.aten.convolution.default}


class Calling(msgspec.Struct, tag=True):
    op: str
    features: frozenset[str]
    within: list[str]
    """The composites that led to it."""


class Returned(msgspec.Struct, tag=True):
    """Ends the innermost open call."""

    counts: bool
    """False if the call was invalid, or if a call within it has taken the blame."""
    rule: Rule | None = None
    """What went wrong, as yet with no condition."""


class Hazards(msgspec.Struct):
    """What earlier processes died of."""

    deadly: set[Call] = set()
    opaque: set[str] = msgspec.field(default_factory=lambda: {"aten::_to_copy", "aten::convolution_backward"})
    """Composites to run whole. What these two call has no twin on the CPU, or not the arguments that matter.

    The kernels of those that are added return dangling references, which only a call from Python follows.
    """


class Explained(Exception):
    """Ends a case whose failure has been noted, or is the CPU's too."""


class Observer(PlainDispatchMode):
    def __init__(self, table: Profile, report: Callable[[Calling | Returned], None], hazards: Hazards) -> None:
        super().__init__()
        self._report, self._hazards = report, hazards
        self._values_read = 0
        self._suspects: list[tuple[Call, Rule]] = []
        self._fatal = {getattr(torch, name) for name in table.fatal_dtypes}
        self._kernels, self._composites, self._missing = set(table.kernels), set(table.composites), set(table.missing)
        self._fallbacks = set(table.fallbacks)
        self._within: list[str] = []
        self._compared: Counter[Call] = Counter()

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.name()
        given = list(leaves((args, kwargs)))
        if all(device.type == "cpu" for device in _facts(given, "device", torch.device)):
            return func(*args, **kwargs)
        call = name, features(func, args, kwargs)
        if call in self._hazards.deadly or name in self._missing or self._fatal & _facts(given, "dtype", torch.dtype):
            raise Explained
        self._compared[call] += 1
        is_native = (name in self._kernels or name in self._hazards.opaque) and not _is_data_dependent(func)
        # A fallback computes on the CPU, but has to give an empty `out` the size of its result.
        comparable = is_native or (name in self._fallbacks and _has_empty_out(func, kwargs))
        twin = (
            map_leaves(_stand_in, (tuple(args), kwargs))
            if comparable and self._compared[call] <= _COMPARISONS_OF_A_CALL
            else None
        )
        self._report(Calling(*call, self._within))
        values_read = self._values_read
        if name in _READ_VALUES:
            self._values_read += 1
        try:
            result, fallbacks = _with_warnings(lambda: self._run(func, args, kwargs))
        except Explained:
            self._report(Returned(False))
            raise
        except Exception as error:
            rule = rule_for(name, error)
            sized_by_garbage = _is_data_dependent(func) or "one of indices is bool" in call[1]
            doubtful = (
                self._suspects or values_read != self._values_read or (sized_by_garbage and rule.effect == "raises")
            )
            is_invalid = _cpu_raises(func, args, kwargs, not (is_native or func.is_view))
            self._report(Returned(not doubtful and not is_invalid, rule))
            raise Explained from None
        if twin and (wrong := _wrong_form(func, (args, kwargs), result, twin)):
            self._report(Returned(False))
            self._suspects.append((call, Rule(name, (), "mismatch", wrong)))
            self._compared[call] -= 1
        elif inner := tuple(sorted(fallbacks - {name})):
            self._report(Returned(True, Rule(name, (), "fallback", fallback_ops=inner)))
        else:
            self._report(Returned(bool(twin) or not comparable))
        return result

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def settle(self, went_wrong: bool, error: Exception | None = None) -> None:
        """A kernel's wrong dtype or shape counts only if it shows in the end: the code around it may put it right."""
        for call, rule in self._suspects[:1] if went_wrong else self._suspects:
            # Autograd does put a gradient's shape right. Other code may only be hiding a wrong value.
            if went_wrong or "backward" in rule.op:
                self._report(Calling(*call, []))
                self._report(Returned(True, (rule_for(rule.op, error) if error else rule) if went_wrong else None))
        self._suspects.clear()

    def _run(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        if func.name() not in self._composites or func.is_view or func.name() in self._hazards.opaque:
            return func(*args, **kwargs)
        self._within.append(func.name())
        try:
            with self:  # so that the overloads that a composite calls are seen
                return run_composite(func, *args, **kwargs)
        finally:
            self._within.pop()


@cache
def _is_data_dependent(func: OpOverload) -> bool:
    packet = func.overloadpacket
    return any(torch.Tag.dynamic_output_shape in getattr(packet, name).tags for name in packet.overloads())


def _has_empty_out(func: OpOverload, kwargs: dict[str, Any]) -> bool:
    outs = leaves([kwargs[argument.name] for argument in func._schema.arguments if argument.is_out])
    return any(not out.numel() for out in outs)


def rule_for(op: str, error: Exception) -> Rule:
    effect: Effect = "unsupported" if DirectML().classify(error) == "unsupported" else "raises"
    text = re.sub(r' at "[^"]*":\d+.*| This could be because.*', "", str(error).strip().partition("\n")[0])
    return Rule(op, (), effect, re.sub(r"\[[-\d, ]*\]|(?<![\w.-])\d+(?![\w-])", "N", text), type(error).__name__)


def _facts(values: list[Any], name: str, kind: type) -> set[Any]:
    found = (getattr(value, name) if isinstance(value, torch.Tensor) else value for value in values)
    return {value for value in found if isinstance(value, kind)}


def _with_warnings(run: Callable[[], Any]) -> tuple[Any, set[str]]:
    """torch holds warnings back until an ordinary call returns, and `apply_` is one that runs our code."""
    results = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.zeros(1).apply_(lambda _: results.append(run()) or 0)  # type: ignore[func-returns-value]
    return results[0], {op for warning in caught if (op := DirectML().fallback_in(str(warning.message)))}


def _stand_in(value: Any) -> Any:
    """Zero is an index that is always valid."""
    if isinstance(value, torch.Tensor):
        return torch.full(value.shape, value.is_floating_point(), dtype=value.dtype)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _cpu_raises(func: OpOverload, args: Any, kwargs: Any, reads_values: bool) -> bool:
    """On garbage, a fallback's CPU kernel may find an index out of range, or a matrix singular."""

    def on_the_cpu(value: Any) -> Any:
        return value.cpu() if reads_values and isinstance(value, torch.Tensor) else _stand_in(value)

    try:
        args, kwargs = map_leaves(on_the_cpu, (tuple(args), kwargs))
    except Exception:
        return False
    try:
        func(*args, **kwargs)
    except Exception:
        return "overrideable" not in func.name()
    return False


def _wrong_form(func: OpOverload, given: Any, result: Any, twin: Any) -> str:
    with contextlib.suppress(Exception):  # the CPU lacks some ops, and refuses some stand-ins
        expected = _CPU_TWINS.get(func, func)(*twin[0], **twin[1])
        # A forward op's further results are a backend's own notes.
        count = None if "backward" in func.name() else 1
        pairs = [("the result", *pair) for pair in zip(list(leaves(result))[:count], leaves(expected), strict=False)]
        pairs += [("an input", *pair) for pair in zip(leaves(tuple(given[0])), leaves(twin[0]), strict=True)]
        for what, found, wanted in pairs:
            if isinstance(found, torch.Tensor) and isinstance(wanted, torch.Tensor):
                if found.dtype != wanted.dtype and count:  # autograd casts a gradient
                    return f"{what} becomes {short_name(found.dtype)}"
                if found.shape != wanted.shape:
                    return f"{what} gets the wrong shape"
    return ""
