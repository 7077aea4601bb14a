"""What the workload suites' tasks share."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from msgspec.structs import replace

from pytest_amdgpu.checks.fallback import watch_fallbacks
from pytest_amdgpu.checks.placement import Fallbacks
from pytest_amdgpu.numerics.compare import compare
from pytest_amdgpu.numerics.policies import OUTPUT_TOLERANCES, whole_model
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome


def compared(actual: torch.Tensor, expected: torch.Tensor) -> Outcome:
    """Judges a model's float32 output against the CPU's."""
    difference = compare(actual, expected, whole_model(OUTPUT_TOLERANCES[torch.float32]))
    outcome = Outcome(status="pass", metrics={"output_error": difference.error})
    return outcome.failed(Cause.WRONG_OUTPUT, f"The output {difference.words}.") if difference.is_wrong else outcome


def watched(context: Context, run: Callable[[], Outcome], kind: str = "") -> Step:
    """A step whose numbers are judged: TF32 is off, and its placement is recorded."""

    def step() -> Outcome:
        found = Fallbacks()
        try:
            with ExitStack() as stack:
                stack.enter_context(without_tf32())
                stack.enter_context(watch_fallbacks(context.backend, found))
                outcome = run()
            outcome = replace(outcome, placement="device" if outcome.status in ("pass", "mismatch") else "unknown")
        except Exception as error:
            outcome = raised(context.backend, error)
        return found.added_to(outcome)

    return Step(step, kind=kind)
