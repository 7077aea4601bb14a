"""Lets a run on the CPU take a device's side wherever a model turns a float into a choice.

At `floor`, `.long()`, `argmax`, `topk` or a comparison, one ulp can pick another bucket or expert. This works on
Python's calls, which are the same on every device, as aten's ops are not.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.trees import tensors_in

# Any call that makes integers or booleans of floats is a decision. So are these, whose results are floats.
_STEPS = {
    *("floor", "ceil", "round", "trunc", "fix", "frac", "sign", "sgn", "heaviside"),
    *("floor_divide", "floordiv", "ifloordiv", "rfloordiv", "remainder", "fmod", "mod", "imod"),
    *("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"),
}
_DIM_POSITIONS = {"topk": 2, "kthvalue": 2, "sort": 1, "argsort": 1}
"""The functions that may break a tie either way."""

Call = tuple[str, int]
"""A function's name, and which of its deciding calls this is, from 1."""


@dataclass(frozen=True)
class Decision:
    """The discrete results of one op, such as argmax, with the values that it chose from."""

    inputs: list[Tensor]
    """Only the floating-point ones."""
    choices: list[Tensor]

    def on_cpu(self) -> "Decision":
        return Decision([x.cpu() for x in self.inputs], [x.cpu() for x in self.choices])


def count_flips(ours: list[Tensor], theirs: list[Tensor]) -> int:
    """Counts the choices on which two runs disagree."""
    pairs = zip(ours, theirs, strict=False)
    return sum(int((a != b).sum()) if a.shape == b.shape else max(a.numel(), b.numel()) for a, b in pairs)


def _dense(value: Any) -> list[Tensor]:
    tensors = tensors_in(value) if isinstance(value, Tensor | tuple) else []
    return [x for x in tensors if x.layout == torch.strided and not x.is_nested and not x.is_meta]


def _floats(value: Any) -> list[Tensor]:
    return [x for x in _dense(value) if x.is_floating_point()]


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [x.detach().clone() for x in tensors]


class _DecisionMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        is_step = name in _STEPS or bool(kwargs.get("rounding_mode"))
        before = _copies(_floats((args, kwargs))) if is_step else []  # it may work in place
        result = func(*args, **kwargs)
        choices = [x for x in _dense(result) if is_step or not (x.is_floating_point() or x.is_complex())]
        if not choices or not (inputs := before or _floats((args, kwargs))):
            return result
        self._calls[name] += 1
        return self.decided((name, self._calls[name]), Decision(inputs, choices), result, (func, args, kwargs))

    def decided(self, call: Call, decision: Decision, result: Any, how: tuple[Callable[..., Any], Any, Any]) -> Any:
        raise NotImplementedError


class RecordDecisions(_DecisionMode):
    """The copies stay on the device, since waiting for it could hide a race."""

    def __init__(self) -> None:
        super().__init__()
        self.decisions: dict[Call, Decision] = {}

    def decided(self, call: Call, decision: Decision, result: Any, how: tuple[Callable[..., Any], Any, Any]) -> Any:
        self.decisions[call] = Decision(_copies(decision.inputs), _copies(decision.choices))
        return result


class FollowDecisions(_DecisionMode):
    """Where the device chose otherwise, decides again from the device's inputs. A wrong choice is thus not followed.

    The caller has to judge those inputs against `inputs`, the CPU's own for each call that flipped or is `watched`.
    """

    def __init__(self, theirs: dict[Call, Decision], watched: Collection[Call] = ()) -> None:
        super().__init__()
        self._theirs, self._watched = theirs, watched
        self.inputs: dict[Call, list[Tensor]] = {}
        self.flips: Counter[Call] = Counter()

    def decided(self, call: Call, decision: Decision, result: Any, how: tuple[Callable[..., Any], Any, Any]) -> Any:
        theirs = self._theirs.get(call)
        if theirs is None or [x.shape for x in theirs.inputs] != [x.shape for x in decision.inputs]:
            return result
        flips = count_flips(decision.choices, theirs.choices)
        if flips or call in self._watched:
            self.inputs[call] = _copies(decision.inputs)
        if not flips:
            return result
        self.flips[call] = flips
        func, args, kwargs = how
        with torch_private.without_autocast():
            given, options = _with_values((args, kwargs), theirs.inputs)
            again = _break_ties(call[0], func(*given, **options), given, options, theirs.choices[0])
        if args and result is args[0]:
            result.data.copy_(again)
            return result
        if isinstance(again, Tensor):
            return again.to(result.dtype)
        return type(result)([new.to(old.dtype) for new, old in zip(again, result, strict=True)])


def _with_values(arguments: Any, values: list[Tensor]) -> Any:
    """Copies of the arguments, whose floats hold `values` and still pass their gradients on."""
    replacements = {id(x): value for x, value in zip(_floats(arguments), values, strict=True)}

    def replace(tensor: Tensor) -> Tensor:
        value = replacements.get(id(tensor), tensor)
        copy = tensor.to(value.dtype, copy=True)
        copy.data.copy_(value.detach())
        return copy

    return torch_private.tree_map_only(Tensor, replace, arguments)


def _break_ties(name: str, result: Any, args: Any, kwargs: Any, indices: Tensor) -> Any:
    """Takes the device's indices if they point at the same values."""
    if name not in _DIM_POSITIONS or not args or kwargs.get("stable"):
        return result
    x, position = args[0], _DIM_POSITIONS[name]
    dim = args[position] if len(args) > position else kwargs.get("dim", -1)
    ours = result if isinstance(result, Tensor) else result[1]
    if indices.shape != ours.shape or not x.dim() or ((indices < 0) | (indices >= x.shape[dim])).any():
        return result

    def picked(chosen: Tensor) -> Tensor:
        values: Tensor = x.gather(dim, chosen if chosen.dim() == x.dim() else chosen.unsqueeze(dim))
        return values

    found, wanted = picked(indices), picked(ours)
    if not kwargs.get("sorted", True):
        found, wanted = found.sort(dim)[0], wanted.sort(dim)[0]
    repeats = (indices.sort(dim)[0].diff(dim=dim) == 0).any() if indices.dim() == x.dim() else False
    if repeats or not torch.equal(found, wanted):
        return result
    values = picked(indices).reshape(indices.shape)
    return indices.clone() if isinstance(result, Tensor) else type(result)([values, indices.clone()])
