"""Judges and words the fallbacks that were seen."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec.structs import replace

from pytest_amdgpu.base.advice import workaround_in
from pytest_amdgpu.checks.fallback import UNKNOWN_PLACE, Fallbacks, kernel_name
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome

_MOST_SITES = 12


def patterns(allow: str | Iterable[str]) -> list[str]:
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
    return Outcome(
        status=None,
        placement="fallback" if found.calls else "device",
        fallback_ops=found.ops,
        notes=describe_sites(found),
    )


def judge(found: Fallbacks, allowed: list[str]) -> Outcome:
    outcome = replace(placement_of(found), status="pass")
    if not (sites := describe_sites(found, allowed)):
        return outcome
    workarounds = {advice for op in found.ops if not is_allowed(op, allowed) and (advice := workaround_in(op))}
    lines = [*sites, *(f"Workaround: {advice}" for advice in sorted(workarounds))]
    return outcome.failed(Cause.CPU_FALLBACK, "\n".join(lines), "error")


def with_announced(outcome: Outcome, announced: Counter[str]) -> Outcome:
    """Adds the fallbacks in a program's output to those that were seen from within it."""
    known = {kernel_name(op) for op in outcome.fallback_ops}
    calls = Counter({(op, UNKNOWN_PLACE): count for op, count in announced.items() if kernel_name(op) not in known})
    if not calls:
        return outcome
    more = judge(Fallbacks(calls=calls), [])
    detail = f"{outcome.detail}\n{more.detail}" if outcome.placement == "fallback" else more.detail
    ops = sorted([*outcome.fallback_ops, *more.fallback_ops])
    return replace(outcome, placement="fallback", fallback_ops=ops, detail=detail)
