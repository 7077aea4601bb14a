"""Keeps a dispatch mode of ours under each of a program's threads, where the program does not notice it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.numerics.tracing import PlainDispatchMode

_MODE_KEYS = ("Python", "PythonTLSSnapshot")
_innermost_mode = torch_private.innermost_dispatch_mode


class ThreadMode(PlainDispatchMode):
    """The base of the dispatch modes that see every op of one of the program's threads.

    It is pushed and popped directly, since `with` sets flags that hold for all threads, and stop `torch.compile`.
    """

    supports_higher_order_operators = True


class Interception:
    """Gives every thread, present or to come, a mode from `make_mode`. Autograd's threads use their caller's."""

    def __init__(self, make_mode: Callable[[], ThreadMode]) -> None:
        self._make_mode = make_mode
        self._older_threads = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        torch_private.push_dispatch_mode(make_mode())
        self._enter_new_threads()
        _hide_from_libraries()
        if self._older_threads:
            _keep_modes_past_inference_mode()

    def reach_this_thread(self) -> None:
        """A thread that was started before torch was imported gets its mode when it first uses the device."""
        if self._older_threads and (thread := threading.get_ident()) in self._older_threads:
            self._older_threads.remove(thread)
            torch_private.push_dispatch_mode(self._make_mode())

    def _enter_new_threads(self) -> None:
        start: Callable[[threading.Thread], None] = vars(threading.Thread)["_bootstrap_inner"]

        def start_under_a_mode(thread: threading.Thread) -> None:
            self._older_threads.discard(threading.get_ident())  # the number of one that has ended is used again
            torch_private.push_dispatch_mode(self._make_mode())
            try:
                start(thread)
            finally:
                leave_this_thread()

        threading.Thread._bootstrap_inner = start_under_a_mode  # type: ignore[attr-defined]


def leave_this_thread() -> ThreadMode | None:
    """Returns the mode. Under one of the program's own it has to stay, since modes leave in order."""
    if not isinstance(mode := _innermost_mode(), ThreadMode):
        return None
    torch_private.pop_dispatch_mode()
    return mode


@contextmanager
def paused() -> Iterator[ThreadMode | None]:
    """Sets this thread's mode aside for a block, and yields it.

    This is for work of our own, and for work that a mode would change.
    """
    mode = leave_this_thread()
    try:
        yield mode
    finally:
        if mode:
            torch_private.push_dispatch_mode(mode)


@contextmanager
def resumed(mode: ThreadMode) -> Iterator[None]:
    """Puts a mode that `paused` has set aside back in force for a block."""
    torch_private.push_dispatch_mode(mode)
    try:
        yield
    finally:
        leave_this_thread()


def _hide_from_libraries() -> None:
    """Some take any mode for a sign that they are being traced."""

    def innermost_mode() -> Any:
        mode = _innermost_mode()
        is_torchs = str(sys._getframe(1).f_globals.get("__name__")).startswith("torch.")
        return None if isinstance(mode, ThreadMode) and not is_torchs else mode

    torch_private.dispatch_module._get_current_dispatch_mode = innermost_mode


def _keep_modes_past_inference_mode() -> None:
    """On leaving, it restores the dispatcher's keys as they were, though a mode has been pushed since."""
    leave = torch.inference_mode.__exit__

    def leave_and_mend(self: Any, *exception: Any) -> None:
        leave(self, *exception)
        for key in map(torch_private.parse_key, _MODE_KEYS):
            torch_private.include_key(key, _innermost_mode() is not None)

    torch.inference_mode.__exit__ = leave_and_mend  # type: ignore[method-assign]
