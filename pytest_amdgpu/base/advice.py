"""Recognises known error texts. It needs only the standard library, so any part of the package may use it."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning", "info"]

_COLOURS = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")


@dataclass(frozen=True)
class Explanation:
    id: str
    severity: Severity
    cause: str
    fix: str
    quote: str
    """The words that were recognised."""


def hint(text: str) -> str:
    """The cause and the fix of a known error, or "" if the text is unknown or already ends in that advice."""
    found = explanations(text)
    return f"{found[0].cause} {found[0].fix}" if found and not any(known.fix in text for known in found) else ""


def explanations(text: str) -> list[Explanation]:
    """Every known error in a message or a whole log, causes before their symptoms."""
    # Terminals wrap and colour lines, and logs repeat them. Bytes keep their positions when their case is folded.
    lines = dict.fromkeys(_COLOURS.sub(b"", text.encode(errors="replace")).splitlines())
    flat = b" ".join(b" ".join(lines).split())
    folded = flat.lower()
    found = []
    for entry, patterns in _known_errors():
        if match := next(filter(None, (pattern.search(folded) for pattern in patterns)), None):
            quote = flat[match.start() : match.end()].decode(errors="replace")
            found.append(Explanation(entry.id, entry.severity, entry.cause, entry.fix, quote))
    return found


@cache
def _known_errors() -> list[tuple[Explanation, list[re.Pattern[bytes]]]]:
    return [
        (
            Explanation(row["id"], row["severity"], row["cause"], row["fix"], ""),
            [re.compile(pattern.encode().lower()) for pattern in row["patterns"]],
        )
        for row in json.loads(Path(__file__).with_name("advice.json").read_bytes())
    ]
