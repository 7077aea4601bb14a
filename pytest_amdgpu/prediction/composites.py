"""Overloads that torch builds from others, for every backend that has no kernel of its own."""

from functools import cache
from typing import Any

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload

IMPLICIT = "CompositeImplicitAutograd"
_KEYS = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", IMPLICIT)


@cache
def composite_key(op: str) -> str:
    """The dispatch key that has the op's composite; "" if it has none."""
    return next((key for key in _KEYS if torch_private.has_kernel(op, key)), "")


def run_composite(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an op through torch's own decomposition of it."""
    return op._op_dk(torch_private.parse_key(composite_key(op.name())), *args, **kwargs)
