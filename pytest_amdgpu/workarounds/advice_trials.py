"""How the suites try a piece of advice on the device, before they give it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.numerics.tracing import PlainDispatchMode
from pytest_amdgpu.workarounds import directml
from pytest_amdgpu.workarounds.guards import applied
from pytest_amdgpu.workarounds.routes import ROUTES
from pytest_amdgpu.workarounds.rules import RouteName, Rule

_RULES = {"optimizer-lerp": [directml.LERP], "directml-recurrent": [directml.RECURRENT_CELLS]}
CAN_BE_TRIED = (*_RULES, "optimizer-foreach", "directml-inference-mode")
"""The ids of the advice."""
_MAY_BE_FASTER: tuple[RouteName, ...] = ("without_miopen", "channels_last", "contiguous", "other_blas", "float32")


@contextmanager
def following(advice: str, device_type: str) -> Iterator[None]:
    """Within the block, code runs as if it had followed the advice with this id."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    with ExitStack() as changes:
        changes.enter_context(applied(_RULES.get(advice, []), device_type, on_trial=True))
        if advice.startswith("optimizer-"):
            changes.enter_context(register_optimizer_step_pre_hook(_choose_plain_loops))
        if advice == "directml-inference-mode":
            changes.enter_context(directml.inference_mode_as_no_grad())
        yield


def routes_for_speed(work: Callable[[], object], device_type: str) -> dict[RouteName, list[Rule]]:
    """Runs slow work once. Returns the routes that may speed it up, each with the rules for the ops that it suits."""
    calls: list[Call] = []

    class Recorder(PlainDispatchMode):
        def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not func.is_view and func._opname not in ("_to_copy", "copy_", "clone"):  # routes are made of these
                calls.append(Call.of(func, args, kwargs))
            return func(*args, **kwargs or {})

    with Recorder():
        work()
    ops = {route: {call.name for call in calls if ROUTES[route].suits(call, device_type)} for route in _MAY_BE_FASTER}
    return {route: [Rule(tuple(sorted(names)), route)] for route, names in ops.items() if names}


def _choose_plain_loops(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        group.update({option: False for option in ("foreach", "fused") if option in group})
