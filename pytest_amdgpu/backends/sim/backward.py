"""Lets an exception in backward reach the program. On a backend that is written in Python, torch aborts in two ways."""

import atexit
import ctypes
import threading
import time
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from pytest_amdgpu.base import torch_private

_PAUSE_SECONDS, _IDLE_SECONDS, _MOST_PAUSES = 0.03, 2e-5, 10
_raise_pending = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyErr_Occurred", ctypes.pythonapi))
_set_aside: list[BaseException] = []


@cache  # torch holds no reference to it
def device_guard() -> object:
    """Makes a device guard that survives a pending exception, to use in place of torch's own.

    When a hook or a dispatch mode raises, autograd asks the guard for its type from a C++ destructor, with the
    exception still pending. That fails any call into Python, which is fatal there. So the exception is set aside, and
    raised when the engine returns without one.
    """
    kind, base = torch_private.DeviceType.PrivateUse1, torch_private.DeviceGuard

    def type_(guard: object) -> object:
        try:
            _raise_pending()
        except BaseException as error:
            if threading.current_thread() is threading.main_thread():  # a signal's, such as Ctrl-C
                raise
            _set_aside.append(error)
        return kind

    vars(torch.autograd)["_engine_run_backward"] = _raising_what_was_set_aside(torch_private.run_backward)
    return type(base)("Guard", (base,), {"type_": type_})()


def _raising_what_was_set_aside(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return run(*args, **kwargs)
        except BaseException as error:
            atexit.unregister(_let_autograd_finish)
            atexit.register(_let_autograd_finish)
            if not (_set_aside and isinstance(error, SystemError)):
                raise
        raise _set_aside.pop()

    return run_backward


def _let_autograd_finish() -> None:
    """After an exception, autograd's thread still has Python objects to free, and waits for the GIL.

    If Python begins to shut down first, it ends that thread inside a C++ destructor. torch can't be asked about the
    thread, so the GIL is left free until the other threads have stopped using the CPU.
    """
    for _ in range(_MOST_PAUSES):
        before = time.process_time() - time.thread_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - time.thread_time() - before < _IDLE_SECONDS:
            return
