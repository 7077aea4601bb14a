"""An option's value as it was given, on the command line or in the ini file."""

import pytest


def flag(name: str) -> str:
    return f"--amd-{name.replace('_', '-')}"


def value(config: pytest.Config, name: str) -> str | None:
    """An option from the command line, or else from the ini file."""
    given: str | None = config.getoption(f"amd_{name}")
    if given is not None:
        return given
    from_ini = config.getini(f"amd_{name}")
    return (",".join(from_ini) if isinstance(from_ini, list) else str(from_ini)) or None


def values(config: pytest.Config, name: str) -> list[str]:
    return list(config.getoption(f"amd_{name}") or config.getini(f"amd_{name}"))


def switch(config: pytest.Config, name: str) -> bool:
    return bool(config.getoption(f"amd_{name}") or config.getini(f"amd_{name}"))
