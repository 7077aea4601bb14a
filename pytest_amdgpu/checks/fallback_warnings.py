"""Hears warnings before any filter does, so that code which silences or records them can't hide a fallback."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

Hear = Callable[[str], None]
Shows = Callable[[str], bool]

# What `warnings` calls after each change to its filters. Python 3.14 has the first.
_ON_CHANGE = next(name for name in ("_filters_mutated_lock_held", "_filters_mutated") if hasattr(warnings, name))
_listeners: list[Hear] = []
_already_heard = ContextVar("already_heard", default=False)


def announce(message: str, also_warn: bool) -> None:
    """Hands a simulated device's fallback warning straight to the listeners."""
    _tell_listeners(message)
    if also_warn:
        token = _already_heard.set(True)
        try:
            warnings.warn(message, stacklevel=1)
        finally:
            _already_heard.reset(token)


def _tell_listeners(message: str) -> None:
    for hear in dict.fromkeys(_listeners):  # once, however many nested blocks it has
        hear(message)


class _Overhearing:
    """In place of a filter's regular expression, it is shown the text of each warning, and matches none."""

    pattern = "(?!)"  # scikit-learn rebuilds the filters from this in its workers

    def match(self, message: str) -> None:
        if not _already_heard.get():
            _tell_listeners(message)


_FILTER = ("ignore", _Overhearing(), Warning, None, 0)


@contextmanager
def _first_among_filters() -> Iterator[None]:
    """From the next change to the filters on."""
    note_change = getattr(warnings, _ON_CHANGE)

    def move_to_front() -> None:
        filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()
        filters[:] = [_FILTER, *(other for other in filters if other is not _FILTER)]
        note_change()

    with mock.patch.object(warnings, _ON_CHANGE, move_to_front):
        yield


@dataclass(frozen=True)
class _Screen:
    shows: Shows
    show: Callable[..., None]

    def __call__(self, message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if self.shows(str(message)):
            self.show(message, *args, **kwargs)


@contextmanager
def listening_to_warnings(hear: Hear, shows: Shows = lambda _: False, every_time: str = "") -> Iterator[None]:
    """Intercepts Python's warnings within the block.

    `hear` gets all warnings, and `shows` picks those to show. Any that match `every_time` get past outer filters.
    """
    with warnings.catch_warnings(), _first_among_filters(), ExitStack() as undo:
        warnings.filterwarnings("always", every_time)
        show = warnings.showwarning
        if not (isinstance(show, _Screen) and show.shows == shows):  # or nested blocks would ask it twice
            warnings.showwarning = _Screen(shows, show)
        undo.callback(torch.set_warn_always, torch.is_warn_always_enabled())
        torch.set_warn_always(True)  # otherwise DirectML warns once in a process, for the first op only
        _listeners.append(hear)
        undo.callback(_listeners.remove, hear)
        yield
