"""An option's value as it was given, on the command line or in the ini file."""

from typing import Any

import pytest


def flag(name: str) -> str:
    """Spells an option's name as it is typed on the command line."""
    return f"--amd-{name.replace('_', '-')}"


def value(config: pytest.Config, name: str) -> str | None:
    """An option from the command line, or else from the ini file."""
    given: str | None = config.getoption(f"amd_{name}")
    return given if given is not None else ",".join(from_ini(config, name)) or None


def values(config: pytest.Config, name: str) -> list[str]:
    """Returns all that was given for an option: on the command line, or else in the ini file."""
    return list(config.getoption(f"amd_{name}") or from_ini(config, name))


def switch(config: pytest.Config, name: str) -> bool:
    """Whether an on-or-off option is set, on the command line or in the ini file."""
    return bool(config.getoption(f"amd_{name}") or config.getini(f"amd_{name}"))


def from_ini(config: pytest.Config, name: str) -> list[str]:
    """Reads an ini key as a list of strings, whichever type it was written in."""
    found: Any
    try:
        found = config.getini(f"amd_{name}")
    except (TypeError, pytest.UsageError):
        # In `[tool.pytest]`, pytest 9 takes only the one declared type, where a list or a number is as natural.
        found = (getattr(config, "_inicfg", None) or config.inicfg)[f"amd_{name}"].value
    return [str(item) for item in found] if isinstance(found, list) else [str(found)]
