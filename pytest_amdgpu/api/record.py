"""What the checks in one test have found."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from pytest_amdgpu.results.outcomes import Outcome


class CheckFailed(AssertionError):
    """A check's verdict, which is already in the record."""


@dataclass
class Record:
    """Collects the outcomes of one test's checks, from which the test's result in the report is made."""

    allowed_fallbacks: list[str] = field(default_factory=list)
    """Those that the baseline has for this test."""
    outcomes: list[Outcome] = field(default_factory=list)
    asked_for_device: bool = False
    used_device: bool = False

    def add(self, check: str, outcome: Outcome, predicted: bool) -> None:
        """Raises CheckFailed unless the check passed."""
        __tracebackhide__ = True
        self.outcomes.append(replace(outcome, family=check))
        if outcome.status != "pass":
            raise CheckFailed(f"Predicted: {outcome.detail}" if predicted else outcome.detail)
