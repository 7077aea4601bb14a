"""Prints lines that hold a driver's or a test's text."""

import json
import re
from collections.abc import Iterable

from pytest_amdgpu.base.text import encodable
from pytest_amdgpu.report.text import printable
from pytest_amdgpu.results.secrets import masked


def without_commands(line: str) -> str:
    """GitHub's runner obeys `::` at the start of a line, and it and Azure's obey `##[` or `##vso[` anywhere."""
    return re.sub(r"^(\s*:)(?=:)|(#)(?=#\w*\[)", r"\g<0> ", printable(line))


def for_terminal(text: str) -> str:
    """Masks secrets, and keeps the lines but nothing else that a terminal or a CI runner would act on."""
    return "\n".join(map(without_commands, masked(encodable(text)).splitlines()))


def show_json(data: object) -> None:
    """Prints data as JSON that no CI runner takes for a command."""
    print(json.dumps(data, indent=1).replace("##", "#\\u0023"))  # a CI runner would obey `##[`


def show(lines: Iterable[str]) -> None:
    """Prints lines so that no CI runner takes them for commands."""
    print("\n".join(map(without_commands, lines)))
