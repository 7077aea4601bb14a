"""Plants faults in the simulated device, from text such as `scale=1.01@mm; abort@sin if empty`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pytest_amdgpu.backends.sim import kernels
from pytest_amdgpu.backends.sim.call import Call
from pytest_amdgpu.backends.sim.conditions import CONDITIONS
from pytest_amdgpu.backends.sim.effects import EFFECTS
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.base.torch_private import OpOverload

_FAULT = re.compile(r"(\w+)(?:=(\S+?))?@(\S+)(?: +if +(\w+(?:=\S+)?(?: +and +\w+(?:=\S+)?)*))?")


@dataclass(frozen=True)
class Fault:
    effect: str
    amount: str | None
    ops: tuple[str, ...]
    conditions: tuple[list[str], ...]
    """Each is a name, and perhaps a value."""

    def __call__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], run: kernels.Run) -> Any:
        # `add` stands for add, add_ and all of their overloads, which share a kernel on a real device.
        if any(fnmatchcase(op._opname.removesuffix("_"), pattern) for pattern in self.ops):
            call = Call(op, list(args), kwargs, run)
            if all(CONDITIONS[name](call, *value) for name, *value in self.conditions):
                return EFFECTS[self.effect](call, *filter(None, [self.amount]))
        return run(args, kwargs)


def plant(text: str) -> None:
    """Replaces the planted faults. Each is EFFECT[=AMOUNT]@OP[,OP...], and maybe `if CONDITION[=VALUE] [and ...]`."""
    faults = [_parse(part.strip()) for part in text.split(";") if part.strip()]
    kernels.hooks[:] = [*faults, *(hook for hook in kernels.hooks if not isinstance(hook, Fault))]


def _parse(text: str) -> Fault:
    match = _FAULT.fullmatch(text)
    if not match:
        raise SetupError(f"the planted fault {text!r} is not EFFECT[=AMOUNT]@OP [if CONDITION[=VALUE]].")
    effect, amount, ops, when = match.groups()
    conditions = tuple(part.split("=", 1) for part in re.split(" +and +", when or "always"))
    if effect not in EFFECTS:
        raise unknown_name("fault effect", effect, EFFECTS)
    for name, *_ in conditions:
        if name not in CONDITIONS:
            raise unknown_name("fault condition", name, CONDITIONS)
    if composite := next(filter(_is_made_of_other_ops, ops.split(",")), None):
        raise SetupError(
            f"the planted fault {text!r} would never happen: torch runs {composite} as other ops. Name a kernel, such "
            "as convolution for conv2d, addmm for linear, or _softmax for softmax."
        )
    return Fault(effect, amount, tuple(ops.split(",")), conditions)


def _is_made_of_other_ops(name: str) -> bool:
    """A private name may be both: `_fused_rms_norm` is a kernel only on a GPU's paths."""
    schemas = torch_private.schemas_of(f"aten::{name}") if name.isidentifier() and not name.startswith("_") else []
    overloads = [f"{schema.name}.{schema.overload_name}".rstrip(".") for schema in schemas]
    known = [overload for overload in overloads if torch_private.has_any_kernel(overload)]
    return bool(known) and all(torch_private.has_kernel(overload, "CompositeImplicitAutograd") for overload in known)
