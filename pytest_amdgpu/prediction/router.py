"""Does to each call what the profile says that the real device would."""

import builtins
import pickle
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.backends.sim.call import Call
from pytest_amdgpu.backends.sim.conditions import CONDITIONS
from pytest_amdgpu.base.advice import workaround_in
from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.errors import PredictedFault
from pytest_amdgpu.base.torch_private import OpOverload, tree_map_only
from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.checks.callers import user_line
from pytest_amdgpu.checks.fallback_warnings import announce
from pytest_amdgpu.prediction import profile
from pytest_amdgpu.prediction.features import features
from pytest_amdgpu.prediction.ledger import Finding, note, open_ledgers
from pytest_amdgpu.prediction.profile import Profile, Rule


def _is_changed(call: Call, name: str) -> bool:
    defaults = {a.name: a.default_value for a in call.op._schema.arguments if a.has_default_value()}
    if name not in call.named:
        return False
    value, default = call.named[name], defaults.get(name)
    if isinstance(value, list | tuple) and isinstance(default, list) and default:
        return any(item != default[0] for item in value)
    return isinstance(value, Tensor) or value != default


def _has_axis_above(call: Call, condition: str) -> bool:
    name, _, axis, *_, limit = re.findall(r"-?\w+", condition)
    tensor = call.named.get(name)
    return (
        isinstance(tensor, Tensor) and -tensor.dim() <= int(axis) < tensor.dim() and tensor.size(int(axis)) > int(limit)
    )


def _includes(call: Call, condition: str) -> bool:
    name, _, item = condition.split()
    return int(item) in (call.named.get(name) or ())


_BY_PATTERN: dict[str, Callable[..., bool]] = {
    profile.LONGER_THAN.format(r"(\d+)"): CONDITIONS["length"],
    profile.CHANGED.format(r"(\w+)"): _is_changed,
    profile.AXIS_ABOVE: _has_axis_above,
    profile.INCLUDES: _includes,
}


def holds(condition: str, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """False for a plain feature."""
    if not (test := _test_for(condition)):
        return False
    if profile.PLANTED_AS.get(condition) in ("nan", "inf", "tiny", "far", "ignored"):
        args = tree_map_only(Tensor, Tensor.cpu, list(args))
    return test(Call(op, list(args), kwargs, lambda *_: None))


@cache
def _test_for(condition: str) -> Callable[[Call], bool] | None:
    for pattern, test in _BY_PATTERN.items():
        if match := re.fullmatch(pattern, condition):
            return partial(_with_value, test, match[1])
    return CONDITIONS.get(profile.PLANTED_AS.get(condition, ""))


def _with_value(test: Callable[..., bool], value: str, call: Call) -> bool:
    return test(call, value)


__tracebackhide__ = True

_NO_KERNEL = "Could not run '{op}' with arguments from the 'CPU' backend."
_WOULD = {"crash": "would end the process", "timeout": "would hang", "mismatch": "would silently go wrong"}


class Router:
    """Matches calls against a profile's rules, and notes or raises what the real device would."""

    def __init__(self, profile: Profile, device_type: str) -> None:
        self.profile, self._device_type = profile, device_type
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in profile.rules:
            self._rules[rule.op].append(rule)
        # Composites ask for channels_last wherever strides look like it, which DirectML's tensors never do.
        self._rules.pop("aten::empty.memory_format", None)
        self._fatal = {getattr(torch, name): rule for name, rule in profile.fatal_dtypes.items()}
        self._fallbacks, self._missing = set(profile.fallbacks), set(profile.missing)
        self._has_warned = False

    def has_rules(self, op: str) -> bool:
        return op in self._rules

    def before(self, op: OpOverload, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """`name` is the overload's in the profile's torch."""
        for ledger in open_ledgers[-1:]:
            ledger.used_device = True
        if torch.is_autocast_enabled(self._device_type) and _has_device_input(op, args):
            self.under_autocast(name)
        is_foreign_view = op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference()
        if self.profile.inference_mode and is_foreign_view:
            self._apply(self.profile.inference_mode, name, "inference_mode", "a view of a weight in inference_mode")
        if name in self._missing:
            self._warn(name)
            self._apply(Rule(name, (), "unsupported", _NO_KERNEL, "NotImplementedError"), name, name, name)
        elif name in self._fallbacks:
            self.fall_back([name])
        if self.profile.measured:
            self._check_measured(name, args)
        if rules := self._rules.get(name):
            found = features(op, args, kwargs)
            met = (r for r in rules if all(part in found or holds(part, op, args, kwargs) for part in r.when))
            if rule := next(met, None):
                self._apply(rule, name, name, f"{name}{rule.condition}")

    def under_autocast(self, name: str) -> None:
        if self.profile.autocast:
            self._apply(self.profile.autocast, name, "autocast", "any op under autocast")

    def after(self, name: str, result: Any) -> None:
        for value in leaves(result):
            if isinstance(value, torch.Tensor) and value.dtype in self._fatal and not value.is_cpu:
                dtype = short_name(value.dtype)
                self._apply(self._fatal[value.dtype], name, dtype, f"a {dtype} tensor")

    def _check_measured(self, name: str, args: Sequence[Any]) -> None:
        dtypes = [short_name(leaf.dtype) for leaf in leaves(tuple(args)) if isinstance(leaf, torch.Tensor)]
        measured = self.profile.measured.get(name)
        if measured is not None and dtypes and set(measured).isdisjoint(dtypes):
            self.is_unknown(name, f"was not measured in {dtypes[0]}")

    def fall_back(self, ops: Iterable[str]) -> None:
        for op in ops:
            note(Finding("fallback", op, op, "would run on the CPU", workaround_in(op)))
            self._warn(op)

    def is_unknown(self, op: str, why: str) -> None:
        note(Finding("unknown", op, op, why))

    def block(self, rule: Rule, way: str) -> None:
        """For a call that is no op, which `rule.op` names."""
        for ledger in open_ledgers[-1:]:
            ledger.used_device = True
        self._apply(rule, rule.op, rule.op, rule.op, way)

    def _warn(self, op: str) -> None:
        is_due = torch.is_warn_always_enabled() or not self._has_warned  # as on DirectML
        self._has_warned = True
        announce(self.profile.warning.replace("{op}", op), also_warn=is_due)

    def _apply(self, rule: Rule, op: str, culprit: str, subject: str, way: str = "") -> None:
        if rule.effect == "fallback":
            return self.fall_back(rule.fallback_ops)
        if rule.effect == "unknown":
            return self.is_unknown(culprit, rule.message)
        if rule.effect == "warning":
            return note(Finding("warning", culprit, subject, rule.message.rstrip("."), rule.fix))
        if rule.effect == "mismatch" and _is_printing():
            return None
        message = rule.message.replace("{op}", op)
        way = way or rule.fix or workaround_in(f"{culprit} {message}", is_blocker=True)
        would = _WOULD.get(rule.effect, f"would raise {rule.error}")
        cause = f"{would}: {(rule.message if op == culprit else rule.message.replace('{op}', '...')).rstrip('.')}"
        note(finding := Finding(rule.effect, culprit, subject, cause, way))
        ending = f"Predicted from {self.profile.name}, at {user_line()}. Workaround: {way}"
        error: Exception
        if rule.effect in ("crash", "timeout", "mismatch"):
            error = PredictedFault(f"{finding.text}.\n{ending}", rule.effect, f"Predicted: {rule.message}")
        else:
            error = _exception_class(rule.error)(f"{message}\n{ending}")
        if not open_ledgers:
            raise error
        return open_ledgers[-1].meet(finding, error)


def _has_device_input(op: OpOverload, args: Sequence[Any]) -> bool:
    """Autocast sees no factory, and no move from the CPU."""
    inputs = args[:1] if op._opname == "_copy_from" else args
    return any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for leaf in leaves(tuple(inputs)))


def _is_printing() -> bool:
    """To choose a format, torch takes the extremes of a tensor in float64, and does not mind what dtype they have."""
    return any(frame.f_globals.get("__name__") == "torch._tensor_str" for frame, _ in traceback.walk_stack(None))


def _exception_class(name: str) -> type[Exception]:
    if name == "UnpicklingError":
        return pickle.UnpicklingError
    plain = ("NotImplementedError", "IndexError", "ValueError", "TypeError")
    found: type[Exception] = getattr(builtins, name if name in plain else "RuntimeError")
    return found
