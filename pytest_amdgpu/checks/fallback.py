"""Notices ops that ran on the CPU. No one signal sees them all, so this watches three."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from pytest_amdgpu.backends.protocol import Backend

_GENERIC_FALLBACK = "aten::_to_cpu"
_LOG_LIMIT = 1 << 20
_stderr_is_ours = False


def claim_stderr() -> None:
    """Says that this process's stderr is a scratch file, which may be read back and emptied."""
    global _stderr_is_ours
    _stderr_is_ours = True


@dataclass
class Fallbacks:
    ops: Counter[str] = field(default_factory=Counter)
    """Calls by overload. The profiler knows no overloads, so names that only it gave end in `.*`."""
    unnamed: list[str] = field(default_factory=list)
    """Warnings of a fallback that name no op."""

    def __bool__(self) -> bool:
        return bool(self.ops or self.unnamed)


@contextmanager
def watch_fallbacks(backend: Backend, found: Fallbacks) -> Iterator[None]:
    """Adds the fallbacks within the block to `found`, even if the block raises."""
    if backend.device.type == "cpu":
        yield
        return
    messages: list[str] = []
    profiled: list[str] = []
    try:
        with ExitStack() as signals:
            signals.enter_context(_python_warnings(messages))
            signals.enter_context(_native_output(messages))
            if backend.device.type != "cuda":  # it has no generic fallback
                signals.enter_context(_generic_fallbacks(profiled))
            yield
    finally:
        named: Counter[str] = Counter()
        for message, count in Counter(messages).items():
            op = backend.fallback_in(message)
            if op:
                named[op] += count
            elif op is not None:
                found.unnamed.append(message.partition(" (Triggered internally")[0][:300])
        bases = {_kernel_name(op) for op in named}
        found.ops.update(named)
        found.ops.update(f"{op}.*" for op in profiled if _kernel_name(op) not in bases)


def _kernel_name(op: str) -> str:
    # `add_` reaches the backend as `add.out`, and the profiler shows only the former.
    return op.partition(".")[0].removesuffix("_")


@contextmanager
def _python_warnings(messages: list[str]) -> Iterator[None]:
    warned_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)  # otherwise DirectML warns once in a process, for the first op only
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        finally:
            torch.set_warn_always(warned_always)
            messages += [str(warning.message) for warning in caught]


@contextmanager
def _native_output(messages: list[str]) -> Iterator[None]:
    """A direct torch.ops call warns on C-level stderr, which in a worker is a file that can be read back."""
    if not _stderr_is_ours:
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


@contextmanager
def _generic_fallbacks(ops: list[str]) -> Iterator[None]:
    """torch's generic fallback copies its arguments with `_to_cpu`, whether or not the backend warns."""
    # The legacy profiler starts in microseconds, where Kineto takes milliseconds and prints.
    config = ProfilerConfig(ProfilerState.CPU, False, False, False, False, False, _ExperimentalConfig())
    _enable_profiler_legacy(config)
    try:
        yield
    finally:
        for events in _disable_profiler_legacy():
            stack: list[list[str]] = []
            for event in events:
                kind = str(event.kind())
                if kind == "push":
                    name = event.name()
                    if name == _GENERIC_FALLBACK and stack and stack[-1]:
                        ops.append(stack[-1].pop())  # once a call, though it copies each list of tensors apart
                    stack.append([name])
                elif kind == "pop" and stack:
                    stack.pop()
