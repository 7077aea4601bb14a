"""Overloads that torch builds from others, for every backend that has no kernel of its own."""

from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

IMPLICIT = "CompositeImplicitAutograd"
_KEYS = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", IMPLICIT)


@cache
def composite_key(op: str) -> str:
    """The dispatch key that has the op's composite; "" if it has none."""
    return next((key for key in _KEYS if torch._C._dispatch_has_kernel_for_dispatch_key(op, key)), "")


def run_composite(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(getattr(torch._C.DispatchKey, composite_key(op.name())), *args, **kwargs)
