"""Runs a model under the check of each op."""

from collections.abc import Callable

from torch import nn

from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity.checker import OpChecker
from pytest_amdgpu.checks.parity.wording import add_to_outcome
from pytest_amdgpu.matrix.outcomes import Outcome


def check_run(
    model: nn.Module, work: Callable[[], object], outcome: Outcome, alive: Callable[[], None] = lambda: None
) -> None:
    """Adds to the outcome what is wrong in `work`, which runs the model, and what could not be checked."""
    tracker = ModuleTracker(model)
    checker = OpChecker(tracker, alive)
    try:
        with tracker.attached(), checker:
            work()
        if not checker.wrong and any(map(_fuses_without_hooks, model.modules())):
            with checker:
                work()
    except Exception as error:
        add_to_outcome(checker, outcome, stopped_by=error)
    else:
        add_to_outcome(checker, outcome)


def _fuses_without_hooks(module: nn.Module) -> bool:
    """The hooks that name the modules keep such a layer from its fused kernel."""
    return isinstance(module, nn.TransformerEncoderLayer) and not module.training
