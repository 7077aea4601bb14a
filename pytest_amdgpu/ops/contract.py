"""Whether a derived case is a valid call, by the op's own shape rules and not because a CPU kernel let it through."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from pytest_amdgpu.ops.case import Case, Operand
from pytest_amdgpu.ops.entry import Entry
from pytest_amdgpu.ops.execution import call, place

META = torch.device("meta")


class NoOpinion(Exception):
    """The meta device lacks the op, or would need the values."""


def results_on_meta(entry: Entry, case: Case) -> list[Any]:
    """Raises what torch's shape rules raise. They compute nothing, so no mistake in a case can do harm here."""
    try:
        return call(entry, case, place(case, META))
    except Exception as error:
        # Arguments of a wrong type never get as far as a kernel, so a TypeError is the meta function's own.
        if isinstance(error, NotImplementedError | TypeError) or "meta" in str(error).lower():
            raise NoOpinion from error
        raise


def is_empty(results: list[Any]) -> bool:
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    return bool(tensors) and not any(tensor.numel() for tensor in tensors)


class Contract:
    def __init__(self, entry: Entry, samples: list[Case]) -> None:
        """`samples` are known to be valid."""
        self._entry = entry
        self._verdicts: dict[Hashable, bool] = {_signature(sample): True for sample in samples}
        try:
            self._has_rules = bool(samples) and bool(results_on_meta(entry, samples[0]))
        except Exception:
            self._has_rules = False

    def allows(self, case: Case, meant_to_be_empty: bool = False) -> bool:
        if not self._has_rules:
            return True
        plain = replace(case, form="call", kwargs={key: value for key, value in case.kwargs.items() if key != "out"})
        signature = _signature(plain)
        if signature not in self._verdicts:
            self._verdicts[signature] = self._judge(plain, meant_to_be_empty)
        return self._verdicts[signature]

    def _judge(self, case: Case, meant_to_be_empty: bool) -> bool:
        try:
            results = results_on_meta(self._entry, case)
        except NoOpinion:
            return True
        except Exception:
            return False
        # A window that no longer fits its input: some CPU kernels return nothing, where GPUs launch an empty grid.
        return meant_to_be_empty or not is_empty(results)


def _signature(case: Case) -> str:
    """All that shape rules look at."""
    shapes = case.map(lambda leaf: (leaf.base.dtype, *leaf.value.shape) if isinstance(leaf, Operand) else leaf)
    return repr((shapes.args, shapes.kwargs))
