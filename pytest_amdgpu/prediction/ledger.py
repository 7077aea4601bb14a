"""What the imitating device has met, for the test or function that is running."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_amdgpu.matrix.document import Status
from pytest_amdgpu.matrix.outcomes import Outcome
from pytest_amdgpu.prediction.profile import Effect
from pytest_amdgpu.report.predictions import BLOCKED, CLEAR, FALLS_BACK, UNKNOWN
from pytest_amdgpu.report.text import counted

STATUS_OF: dict[Effect, Status] = {
    "raises": "error",
    "unsupported": "unsupported",
    "crash": "crash",
    "timeout": "timeout",
    "mismatch": "mismatch",
}
_CATCHABLE = ("raises", "unsupported")


class Finding(NamedTuple):
    effect: Effect
    op: str
    """The overload; or the dtype or mode, where it hits every op."""
    text: str
    way_round: str = ""


@dataclass(eq=False)
class Ledger:
    counts: Counter[Finding] = field(default_factory=Counter)
    lines: dict[Finding, str] = field(default_factory=dict)
    """Where each was first met."""
    used_device: bool = False
    carrying_on: bool = False
    """Blockers are noted but not raised, so that those behind them are met too."""
    raised: list[str] = field(default_factory=list)
    """The messages of the exceptions that stood for blockers."""

    def take_over(self, other: "Ledger") -> None:
        self.counts += other.counts
        self.lines = other.lines | self.lines
        self.used_device |= other.used_device
        self.raised += other.raised

    def stopped_by_blocker(self, error: BaseException | None) -> bool:
        seen: set[int] = set()
        while error and id(error) not in seen:
            if any(message in str(error) for message in self.raised):
                return True
            seen.add(id(error))
            error = error.__cause__ or error.__context__
        return False

    def list_the_rest(self, run_again: Callable[[], object]) -> None:
        """Runs code that a blocker has stopped a second time, to its end."""
        earlier, self.counts, self.carrying_on = self.counts, Counter(), True
        try:
            with suppress(Exception):
                run_again()
        finally:
            self.counts, self.carrying_on = earlier | self.counts, False

    def blockers(self, stopped: bool) -> list[Finding]:
        """An exception that the code caught is none. What ends the process or gives wrong values can't be caught."""
        return [
            found for found in self.counts if found.effect in STATUS_OF and (stopped or found.effect not in _CATCHABLE)
        ]

    def outcome(self, stopped: bool, finished: bool) -> Outcome:
        blockers = self.blockers(stopped)
        unknown = [found for found in self.counts if found.effect == "unknown"]
        fallbacks = [found for found in self.counts if found.effect == "fallback"]
        reasons = [self.describe(found) for found in (*blockers, *unknown, *fallbacks)]
        if not finished and not stopped:
            reasons.append("It failed for a reason of its own, so the rest of it is unknown.")
        verdict = BLOCKED if blockers else UNKNOWN if unknown or not finished else FALLS_BACK if fallbacks else CLEAR
        return Outcome(
            status=None,
            placement="fallback" if fallbacks else "unknown" if verdict == UNKNOWN else "device",
            fallback_ops=sorted({found.op for found in fallbacks}),
            metrics={"prediction": verdict, "blockers": sorted({found.op for found in blockers}), "reasons": reasons},
        )

    def describe(self, finding: Finding) -> str:
        way_round = f" A way round: {finding.way_round}" if finding.way_round else ""
        return f"{finding.text} ({counted(self.counts[finding], 'call')}, from {self.lines[finding]}).{way_round}"


open_ledgers: list[Ledger] = []
"""The innermost, which is last, takes the entries."""


@contextmanager
def keeping(ledger: Ledger) -> Iterator[Ledger]:
    open_ledgers.append(ledger)
    try:
        yield ledger
    finally:
        open_ledgers.pop()
