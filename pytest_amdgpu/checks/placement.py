"""Holds, judges and words the fallbacks that were seen. It needs no torch."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import replace

from pytest_amdgpu.base.advice import workaround_in
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome

_MOST_SITES = 12


class Span:
    """One op in the tree that the profiler records."""

    __slots__ = ("end", "name", "parent", "start")

    def __init__(self, name: str, parent: "Span | None", start: Any) -> None:
        self.name, self.parent, self.start, self.end = name, parent, start, start

    @property
    def seconds(self) -> float:
        return float(self.start.cpu_elapsed_us(self.end)) / 1e6

    def ancestors(self) -> Iterator["Span"]:
        span = self.parent
        while span:
            yield span
            span = span.parent


@dataclass(eq=False)
class Fallbacks:
    """What the watcher found in one block."""

    wants_names: bool = True
    """Naming a fallback that gives no warning takes the profiler, whose records pile up in a long test."""
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By op and line. The op is "" if nothing names it, and ends in `.*` if only the profiler does."""
    unnamed: set[str] = field(default_factory=set)
    """The announcements that name no op."""
    used_device: bool = False
    spans: list[Span] = field(default_factory=list)
    """In a worker, all that the profiler recorded."""

    @property
    def ops(self) -> list[str]:
        return sorted({op.removesuffix(".*") for op, _ in self.calls if op})

    def added_to(self, outcome: Outcome) -> Outcome:
        """A copy of a suite's outcome with these fallbacks. Its cell completes the names that end in `.*`."""
        if not self.calls:
            return outcome
        ops = sorted({*outcome.fallback_ops, *(op for op, _ in self.calls if op)})
        return replace(outcome, placement="fallback", fallback_ops=ops, notes=[*outcome.notes, *sorted(self.unnamed)])


def kernel_name(op: str) -> str:
    """Reduces an op's name to what its overloads and its in-place form share."""
    # `add_` reaches the backend as `add.out`, and the profiler shows only the former.
    return op.partition(".")[0].removesuffix("_")


def patterns(allow: str | Iterable[str]) -> list[str]:
    """Turns the user's `allow` argument into patterns for full op names."""
    given = allow.replace(",", " ").split() if isinstance(allow, str) else allow
    names = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"allow={allow!r} is not a list of op names. An example is ['aten::lerp.Scalar_out'].")
    return [name if "::" in name or name == "*" else f"aten::{name.removeprefix('aten.')}" for name in names]


def is_allowed(op: str, allowed: Iterable[str]) -> bool:
    """A name without an overload stands for them all, and for the in-place form."""
    return any(
        fnmatchcase(op, pattern) or (("." not in pattern or "." not in op) and kernel_name(pattern) == kernel_name(op))
        for pattern in allowed
    )


def describe_sites(found: Fallbacks, allowed: Iterable[str] = ()) -> list[str]:
    every = [(op.removesuffix(".*"), line, calls) for (op, line), calls in found.calls.most_common()]
    sites = [(op, line, calls) for op, line, calls in every if not is_allowed(op, allowed)]
    lines = [
        f"CPU fallback {op or '(an op that the backend does not name)'}, {counted(calls, 'call')}, from {line}."
        for op, line, calls in sites[:_MOST_SITES]
    ]
    if more := sites[_MOST_SITES:]:
        lines.append(f"And at {counted(len(more), 'more place')}: {', '.join(sorted({op for op, _, _ in more}))}.")
    return lines


def placement_of(found: Fallbacks) -> Outcome:
    """Makes an outcome that says where the ops ran, and neither passes nor fails."""
    return Outcome(
        status=None,
        placement="fallback" if found.calls else "device",
        fallback_ops=found.ops,
        notes=describe_sites(found),
    )


def judge(found: Fallbacks, allowed: list[str]) -> Outcome:
    """Fails, with any known workarounds, if an op ran on the CPU that `allowed` does not match."""
    outcome = replace(placement_of(found), status="pass")
    if not (sites := describe_sites(found, allowed)):
        return outcome
    workarounds = {advice for op in found.ops if not is_allowed(op, allowed) and (advice := workaround_in(op))}
    lines = [*sites, *(f"Workaround: {advice}" for advice in sorted(workarounds))]
    return outcome.failed(Cause.CPU_FALLBACK, "\n".join(lines), "error")
