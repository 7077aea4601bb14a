"""What the imitating device has met, for the test or function that is running."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import NamedTuple

import msgspec

from pytest_amdgpu.checks.callers import user_line
from pytest_amdgpu.prediction.handlers import callers, would_be_caught
from pytest_amdgpu.prediction.profile import Effect
from pytest_amdgpu.report.predictions import Reason, by_cause
from pytest_amdgpu.results.document import Status
from pytest_amdgpu.results.metrics import BLOCKED, CLEAR, FALLS_BACK, UNKNOWN
from pytest_amdgpu.results.outcomes import Outcome

STATUS_OF: dict[Effect, Status] = {
    "raises": "error",
    "unsupported": "unsupported",
    "crash": "crash",
    "timeout": "timeout",
    "mismatch": "mismatch",
}
_CATCHABLE = ("raises", "unsupported")


class Finding(NamedTuple):
    """One thing that the real device is predicted to do to a call, such as refuse it or fall back."""

    effect: Effect
    op: str
    """The overload; or the dtype or mode, where it hits every op."""
    subject: str
    """The op with the condition under which it is hit, in words."""
    cause: str
    """The rest of the sentence. Findings that share it are listed together, so `{op}` stands in for the op."""
    workaround: str = ""

    @property
    def text(self) -> str:
        return f"{self.subject} {self.cause.replace('{op}', self.op)}"


@dataclass(eq=False)
class Ledger:
    """Collects the findings of one run of a test or program.

    Open a `Ledger(carrying_on=True)`, run the code once, and ask for
    `outcome(stopped=ledger.stopped_by_blocker(error), finished=error is None)`. The code may well finish although it is
    blocked: `first_error` is then what would have ended it, with its traceback, and the caller has to fail with that.
    """

    counts: Counter[Finding] = field(default_factory=Counter)
    lines: dict[Finding, str] = field(default_factory=dict)
    """Where each was first met."""
    used_device: bool = False
    carrying_on: bool = False
    """Blockers are noted but not raised. An exception that the code would catch is still raised, and is no blocker."""
    never_raises: bool = False
    """For work of our own, whose findings nobody reads."""
    raised: dict[str, Finding] = field(default_factory=dict)
    """By the messages of the exceptions that stood for them, the latest last."""
    passed_over: set[Finding] = field(default_factory=set)
    first_error: Exception | None = None
    """The exception of the first blocker that was passed over."""
    stopped_by_limit: bool = False
    """What ended the code was a limit of the prediction."""

    def note(self, finding: Finding, place: str = "") -> None:
        self.counts[finding] += 1
        if finding not in self.lines:
            self.lines[finding] = place or user_line()

    def read_project(self, start: Path) -> None:
        """Notes what stands against the project that a folder belongs to, where the device has rules for that."""

    def explain(self, error: BaseException) -> Finding | None:
        """Notes and returns the cause of an exception that no rule raised, if it is known."""
        return None

    def advice(self, error: BaseException | None) -> list[str]:
        """For a real device: what a prediction would have said of the project, and of the exception that ended it."""
        return []

    def remarks(self, stopped: bool) -> list[Finding]:
        """The warnings that are known only at the end."""
        return []

    def meet(self, finding: Finding, error: Exception) -> None:
        """Raises the device's `error`, or carries on."""
        __tracebackhide__ = True
        if self.never_raises:
            return
        if not self.carrying_on or (finding.effect in _CATCHABLE and would_be_caught(type(error))):
            self.raised.pop(str(error), None)
            self.raised[str(error)] = finding
            raise error
        self.passed_over.add(finding)
        if self.first_error is None:
            trace = None
            for frame in callers():
                trace = TracebackType(trace, frame, frame.f_lasti, frame.f_lineno)
            self.first_error = error.with_traceback(trace)

    def take_over(self, other: "Ledger") -> None:
        self.counts += other.counts
        self.lines = other.lines | self.lines
        self.used_device |= other.used_device
        self.raised |= other.raised

    def stopped_by_blocker(self, error: BaseException | None) -> bool:
        seen: set[int] = set()
        while error and id(error) not in seen:
            if error is self.first_error or any(message in str(error) for message in self.raised):
                return True
            seen.add(id(error))
            error = error.__cause__ or error.__context__
        return False

    def blockers(self, stopped: bool) -> list[Finding]:
        """An exception that the code caught is none. What ends the process or gives wrong values can't be caught."""
        uncaught = self.passed_over.union(list(self.raised.values())[-1:] if stopped else ())
        fatal = STATUS_OF.keys() - _CATCHABLE
        return [found for found in self.counts if found.effect in fatal or found in uncaught]

    def outcome(self, stopped: bool, finished: bool) -> Outcome:
        blockers = self.blockers(stopped)
        unknown = [found for found in self.counts if found.effect == "unknown"]
        fallbacks = [found for found in self.counts if found.effect == "fallback"]
        warnings = [*(found for found in self.counts if found.effect == "warning"), *self.remarks(stopped)]
        causes = by_cause(map(self._reason, (*blockers, *unknown, *fallbacks, *warnings)))
        reasons = list(map(str, causes))
        if stopped:
            reasons.append("It stopped at a blocker, so the rest of it is unknown.")
        elif not finished:
            why = "could not be followed further" if self.stopped_by_limit else "failed for a reason of its own"
            reasons.append(f"It {why}, so the rest of it is unknown.")
        verdict = BLOCKED if blockers else UNKNOWN if unknown or not finished else FALLS_BACK if fallbacks else CLEAR
        return Outcome(
            status=None,
            placement="fallback" if fallbacks else "unknown" if verdict == UNKNOWN else "device",
            fallback_ops=sorted({found.op for found in fallbacks}),
            metrics={
                "prediction": verdict,
                "blockers": sorted({found.op for found in blockers}),
                "reasons": reasons,
                "causes": msgspec.json.decode(msgspec.json.encode(causes)),
            },
        )

    def describe(self, finding: Finding) -> str:
        return str(self._reason(finding))

    def _reason(self, found: Finding) -> Reason:
        verdict = {"unknown": UNKNOWN, "fallback": FALLS_BACK, "warning": CLEAR}.get(found.effect, BLOCKED)
        cause, subjects = found.cause.replace("{op}", "..."), {found.subject: found.text}
        return Reason(verdict, cause, found.workaround, subjects, self.counts[found], (self.lines[found],))


open_ledgers: list[Ledger] = []
"""The innermost, which is last, takes the entries."""


def note(finding: Finding) -> None:
    """Adds a finding to the innermost open ledger, if there is one."""
    for ledger in open_ledgers[-1:]:
        ledger.note(finding)


@contextmanager
def keeping(ledger: Ledger) -> Iterator[Ledger]:
    """Makes this the ledger that gets the findings within the block."""
    open_ledgers.append(ledger)
    try:
        yield ledger
    finally:
        open_ledgers.pop()
