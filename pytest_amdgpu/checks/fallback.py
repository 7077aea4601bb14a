"""Notices ops that ran on the CPU. No one signal sees them all, so this watches three."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.fallback_warnings import listening_to_warnings
from pytest_amdgpu.checks.profiling import Span, profiled
from pytest_amdgpu.process import protocol
from pytest_amdgpu.results.outcomes import Outcome

GENERIC_FALLBACK = "aten::_to_cpu"
_LOG_LIMIT = 1 << 20


@dataclass
class Fallbacks:
    ops: Counter[str] = field(default_factory=Counter)
    """Calls by overload. The profiler knows no overloads, so names that only it gave end in `.*`."""
    unnamed: list[str] = field(default_factory=list)
    """Warnings of a fallback that name no op."""

    spans: list[Span] = field(default_factory=list)
    generic: list[Span] = field(default_factory=list)
    """The calls that went through torch's generic fallback."""

    def add_to(self, outcome: Outcome) -> None:
        if self.ops or self.unnamed:
            outcome.placement = "fallback"
            outcome.fallback_ops = sorted({*outcome.fallback_ops, *self.ops})
            outcome.notes += sorted(set(self.unnamed))


@contextmanager
def watch_fallbacks(backend: Backend, found: Fallbacks) -> Iterator[None]:
    """Adds the fallbacks within the block to `found`, even if the block raises."""
    if backend.device.type == "cpu":
        yield
        return
    messages: list[str] = []
    spans: list[Span] = []
    try:
        with ExitStack() as signals:
            signals.enter_context(listening_to_warnings(messages.append))
            signals.enter_context(_native_output(messages))
            if has_generic_fallback(backend):
                signals.enter_context(profiled(spans))
            yield
    finally:
        named: Counter[str] = Counter()
        for message, count in Counter(messages).items():
            op = backend.fallback_in(message)
            if op:
                named[op] += count
            elif op is not None:
                found.unnamed += [message.partition(" (Triggered internally")[0][:300]] * count
        generic = generic_fallbacks(spans)
        found.ops.update(named)
        found.ops.update(f"{call.name}.*" for call in unwarned(generic, named))
        found.spans += spans
        found.generic += generic


def kernel_name(op: str) -> str:
    # `add_` reaches the backend as `add.out`, and the profiler shows only the former.
    return op.partition(".")[0].removesuffix("_")


def has_generic_fallback(backend: Backend) -> bool:
    return backend.device.type not in ("cpu", "cuda")


def generic_fallbacks(spans: Iterable[Span]) -> list[Span]:
    """torch's generic fallback copies its arguments with `_to_cpu`, whether or not the backend warns."""
    return list(dict.fromkeys(span.parent for span in spans if span.name == GENERIC_FALLBACK and span.parent))


def unwarned(calls: Iterable[Span], warned_ops: Iterable[str]) -> list[Span]:
    """A warning names the overload, so the profiler's word counts only where there was none."""
    kernels = {kernel_name(op) for op in warned_ops}
    return [call for call in calls if kernel_name(call.name) not in kernels]


@contextmanager
def _native_output(messages: list[str]) -> Iterator[None]:
    """A direct torch.ops call warns on C-level stderr, which in a worker is a file that can be read back."""
    if not protocol.stderr_is_scratch:
        yield
        return
    before = os.fstat(2)
    try:
        yield
    finally:
        size = os.fstat(2).st_size
        if size > before.st_size:
            os.lseek(2, before.st_size, os.SEEK_SET)
            messages += os.read(2, size - before.st_size).decode(errors="replace").splitlines()
            if size > _LOG_LIMIT:
                os.ftruncate(2, 0)
                os.lseek(2, 0, os.SEEK_SET)
