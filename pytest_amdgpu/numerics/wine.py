"""Lets an exception leave one of our dispatch modes in backward, under Wine.

Wine's C++ runtime crashes as autograd hands a Python exception from its own thread to the caller's, though a C++
exception gets through. So the mode returns a value that torch refuses, and the real exception is raised afterwards.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from pytest_amdgpu.base import torch_private

_set_aside: list[Exception] = []


def surviving_wine(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a mode's `__torch_dispatch__`."""

    @wraps(dispatch)
    def dispatch_or_set_aside(*args: Any, **kwargs: Any) -> Any:
        try:
            return dispatch(*args, **kwargs)
        except Exception as error:
            if sys._getframe().f_back:  # only autograd's thread calls this with no Python above it
                raise
            _set_aside.append(error)
            return object()

    _raise_after_backward()
    return dispatch_or_set_aside


@cache
def _raise_after_backward() -> None:
    run = torch_private.run_backward

    @wraps(run)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except Exception:
            if not _set_aside:
                raise
        raise _set_aside.pop()

    vars(torch.autograd)["_engine_run_backward"] = run_backward
