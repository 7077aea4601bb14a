"""Runs a model under the check of each op."""

from collections.abc import Callable

from torch import nn

from pytest_amdgpu.checks.compiled import eagerly
from pytest_amdgpu.checks.fallback import unwatched
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity.checker import OpChecker, OpFindings

EachOp = Callable[[nn.Module, Callable[[], object]], OpFindings]
"""`check_each_op`, with whatever its caller needs around it."""


def check_each_op(model: nn.Module, work: Callable[[], object], alive: Callable[[], None] = lambda: None) -> OpFindings:
    """What is wrong in `work`, which runs the model, and what could not be checked."""
    tracker = ModuleTracker(model)
    checker = OpChecker(tracker, alive, corrects=True)
    found = _run(model, work, tracker, checker)
    if found.stopped_by and checker.has_raised:
        # Not from the start, or a model that catches an op's exception would never take its other path.
        checker = OpChecker(tracker, alive, corrects=True)
        checker.stands_in = True
        again = _run(model, work, tracker, checker)
        return again if again.raising_ops else found
    return found


def _run(model: nn.Module, work: Callable[[], object], tracker: ModuleTracker, checker: OpChecker) -> OpFindings:
    with unwatched(), eagerly():
        try:
            with tracker.attached(), checker:
                work()
            if any(map(_fuses_without_hooks, model.modules())):
                with checker:
                    work()
        except Exception as error:
            return checker.findings(stopped_by=error)
    return checker.findings()


def _fuses_without_hooks(module: nn.Module) -> bool:
    """The hooks that name the modules keep such a layer from its fused kernel."""
    return isinstance(module, nn.TransformerEncoderLayer) and not module.training
