"""Runs a reference in a thread of its own.

Inside an op autograd is off, and the user's modes, hooks and profiler are on. Another thread has none of that. These
are not `threading`'s threads, so a program that joins all of those does not wait for them. Nor are they an executor's,
which refuses work once the main thread has ended, while the program's other threads and exit handlers still run.
"""

import _thread
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_Inbox = SimpleQueue[Callable[[], None]]
_idle: list[_Inbox] = []
_serving = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # a child has none of its parent's threads


def in_reference_thread(work: Callable[[], T]) -> T:
    """Returns what `work` returns, or raises what it raises. Several threads may call this at once."""
    if (inbox := _free_thread()) is None:
        with torch.inference_mode(False):  # which turns autograd back on
            return work()
    # A thread that frees a tensor while Python exits aborts the process, so the caller keeps and frees everything.
    state: dict[str, Any] = {"work": work}
    finished: SimpleQueue[None] = SimpleQueue()

    def job() -> None:
        try:
            state["result"] = state["work"]()
        except BaseException as error:
            state["error"] = error
        finished.put(None)

    inbox.put(job)
    finished.get()
    _idle.append(inbox)
    try:
        if "error" in state:
            raise state["error"]
        result: T = state["result"]
        return result
    finally:
        state.clear()


def is_reference_thread() -> bool:
    """Whether the caller is a reference, whose backward passes are not the program's."""
    return hasattr(_serving, "inbox")


def _free_thread() -> _Inbox | None:
    """The inbox of a thread that has nothing to do. None if no other thread can run any more."""
    if sys.is_finalizing():
        return None
    try:
        return _idle.pop()
    except IndexError:
        inbox: _Inbox = SimpleQueue()
    try:
        _thread.start_new_thread(_serve, (inbox,))
    except RuntimeError:  # Python 3.12 starts none once shutdown has begun
        return None
    return inbox


def _serve(inbox: _Inbox) -> None:
    _serving.inbox = inbox
    while True:
        inbox.get()()
