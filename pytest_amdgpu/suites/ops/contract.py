"""Whether a derived case is a valid call, by the op's own shape rules and not because a CPU kernel let it through."""

from dataclasses import replace
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch

from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import call, place

META = torch.device("meta")
Ruling = Literal["valid", "empty", "invalid", "unknown"]

_LIKE_FLOAT32 = ({torch.float16}, {torch.bfloat16}, {torch.float64})
_rulings: WeakKeyDictionary[Entry, dict[int, Ruling]] = WeakKeyDictionary()


class NoOpinion(Exception):
    """The meta device lacks the op, or would need the values."""


def results_on_meta(entry: Entry, case: Case) -> list[Any]:
    """Runs a case on the meta device, and raises what torch's shape rules raise.

    They compute nothing, so no mistake in a case can do harm here.
    """
    try:
        return call(entry, case, place(case, META))
    except Exception as error:
        # Arguments of a wrong type never get as far as a kernel, so a TypeError is the meta function's own.
        if isinstance(error, NotImplementedError | TypeError) or "meta" in str(error).lower():
            raise NoOpinion from error
        raise


def is_empty(results: list[Any]) -> bool:
    """Whether there are tensors among the results, and none of them has an element."""
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    return bool(tensors) and not any(tensor.numel() for tensor in tensors)


class Contract:
    """Decides which derived cases an op has to accept."""

    def __init__(self, entry: Entry, samples: list[Case]) -> None:
        """`samples` are known to be valid."""
        self._entry = entry
        self._valid = {_signature(_for_rules(sample)) for sample in samples}
        first = _for_rules(samples[0]) if samples else None
        self._has_rules = first is not None and _ruling(entry, first, _signature(first)) in ("valid", "empty")

    def allows(self, case: Case, meant_to_be_empty: bool = False) -> bool:
        if not self._has_rules:
            return True
        plain = _for_rules(case)
        if (signature := _signature(plain)) in self._valid:
            return True
        ruling = _ruling(self._entry, plain, signature)
        # A window that no longer fits its input: some CPU kernels return nothing, where GPUs launch an empty grid.
        return ruling != "invalid" and (meant_to_be_empty or ruling != "empty")


def _for_rules(case: Case) -> Case:
    """The plain call. Shape rules are slow and the same for every float dtype, so float32 stands for them all."""
    plain = replace(case, form="call", kwargs={key: value for key, value in case.kwargs.items() if key != "out"})
    floats = {x.base.dtype for x in plain.operands if x.base.is_floating_point() or x.base.is_complex()}
    names_a_dtype = any(isinstance(leaf, torch.dtype) for leaf in leaves((plain.args, plain.kwargs)))
    is_special = any(x.on_host or x.base.layout != torch.strided for x in plain.operands)
    if names_a_dtype or is_special or floats not in _LIKE_FLOAT32:
        return plain
    return plain.swap(
        {x: replace(x, base=x.base.to(META, torch.float32)) for x in plain.operands if x.base.dtype in floats}
    )


def _ruling(entry: Entry, case: Case, signature: str) -> Ruling:
    known, key = _rulings.setdefault(entry, {}), hash(signature)
    if key not in known:
        try:
            results = results_on_meta(entry, case)
            known[key] = "empty" if is_empty(results) else "valid" if results else "unknown"
        except Exception as error:
            known[key] = "unknown" if isinstance(error, NoOpinion) else "invalid"
    return known[key]


def _signature(case: Case) -> str:
    """All that shape rules look at."""
    shapes = case.map(lambda leaf: (leaf.base.dtype, *leaf.value.shape) if isinstance(leaf, Operand) else leaf)
    return repr((shapes.args, shapes.kwargs))
