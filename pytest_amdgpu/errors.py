"""The error for anything that the user can put right, shown without a traceback."""

import difflib
from collections.abc import Iterable


class SetupError(Exception):
    """A bad option or file, or a missing device. The message names the cause and the fix."""


def unknown_name(what: str, given: str, known: Iterable[str]) -> SetupError:
    names = list(known)
    nearest = difflib.get_close_matches(given, names, n=3, cutoff=0.6)
    nearest += [name for name in names if name.endswith(f".{given}") and name not in nearest]
    message = f"unknown {what} {given!r}."
    if nearest:
        message += f" Did you mean {' or '.join(map(repr, nearest))}?"
    if len(names) <= 20:
        message += f" Choose from: {', '.join(names)}."
    return SetupError(message)
