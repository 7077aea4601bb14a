"""The errors that users see."""

from collections.abc import Iterable
from typing import Literal


class SetupError(Exception):
    """A bad option or file, or a missing device. The message names the cause and the fix."""


class NoDevice(SetupError):
    """A backend has no device to give. The parts are kept apart for the doctor, which has better fixes."""

    def __init__(self, problem: str, fix: str = "", code: str = "") -> None:
        super().__init__(f"{problem}. {fix}" if fix else problem)
        self.problem, self.code = problem, code


class ToolLimit(NotImplementedError):
    """The user's code asked for something that this tool can't do, though the real device may.

    It is never the program's error, nor the device's.
    """

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}".strip())
        self.cause, self.fix = cause, fix


class PredictedFault(Exception):
    """The device that is imitated would end the process, hang or silently give a wrong value here.

    It is no RuntimeError, since code that catches those could not catch this on the real device.
    """

    def __init__(
        self, message: str, status: Literal["crash", "timeout", "mismatch"] = "crash", cause: str = ""
    ) -> None:
        super().__init__(message)
        self.status, self.cause = status, cause


def unknown_name(what: str, given: str, known: Iterable[str], lists_all: bool = True) -> SetupError:
    """Makes the error for a mistyped name, with the nearest known ones."""
    import difflib  # an idle plugin, and each process of a checked program, imports this module

    names = list(known)
    nearest = difflib.get_close_matches(given, names, n=3, cutoff=0.6)
    nearest += [name for name in names if name.endswith(f".{given}") and name not in nearest]
    nearest = nearest or [name for name in names if given and given in name][:3]
    message = f"unknown {what} {given!r}."
    if nearest:
        message += f" Did you mean {' or '.join(map(repr, nearest))}?"
    if lists_all and len(names) <= 20:
        message += f" Choose from: {', '.join(names)}."
    return SetupError(message)
