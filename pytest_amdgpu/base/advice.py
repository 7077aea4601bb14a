"""The one table of advice. It needs only the standard library, so any part of the package may use it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]

_COLOURS = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
_FILES = ("advice.json", "common_causes.json")
_LAST_RESORT = "directml-kernel-limit"


@dataclass(frozen=True)
class Advice:
    """A row of advice.json."""

    id: str
    severity: Severity
    cause: str
    fix: str
    sources: Sequence[str]
    patterns: Sequence[str] = ()
    """For the error's text in a message or a log, in any case and across lines."""
    symptom: str = ""
    """A pattern for the ops and errors that the fix gets round, whether they fall back or fail."""
    blocker: str = ""
    """A pattern for those that it gets round only where they fail."""
    variants: Sequence[Mapping[str, Any]] = ()
    """Other causes of the same text. Each has a `cause`, a `fix`, and under `if` the traits that make it likely.

    One that several texts have stands in common_causes.json, and the row gives its name.
    """
    needs_cuda: bool = False
    """Its text means that the code can't do without CUDA, or an NVIDIA GPU."""
    title: str = ""
    """If its text stands for one fault, in whichever op it shows: that finding's title."""


@dataclass(frozen=True)
class Explanation:
    id: str
    severity: Severity
    cause: str
    fix: str
    quote: str
    """The words that were recognised."""


@cache
def table() -> dict[str, Advice]:
    rows, common = (json.loads(Path(__file__).with_name(name).read_bytes()) for name in _FILES)
    for row in rows:
        row["variants"] = [common[one] if isinstance(one, str) else one for one in row.get("variants", ())]
    return {row["id"]: Advice(**row) for row in rows}


def advice_for(symptom: str) -> Advice | None:
    """`symptom` holds the name of an op that falls back or fails, or its error."""
    return next((row for row in table().values() if row.symptom and re.search(row.symptom, symptom)), None)


def workaround_in(symptom: str, is_blocker: bool = False) -> str:
    """What to do about an op, or "" if nothing is known. For one that fails there is always the CPU."""
    if known := advice_for(symptom):
        return known.fix
    if not is_blocker:
        return ""
    fitting = (row for row in table().values() if row.blocker and re.search(row.blocker, symptom))
    return next(fitting, table()[_LAST_RESORT]).fix


def hint(text: str) -> str:
    """The cause and the fix of a known error, or "" if the text is unknown or already ends in that advice."""
    found = explanations(text)
    return f"{found[0].cause} {found[0].fix}" if found and not any(known.fix in text for known in found) else ""


@cache
def named_fault(text: str) -> str:
    """The id of the row with a title that an error's text matches, or ""."""
    return next((found.id for found in explanations(text) if table()[found.id].title), "")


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
def _known_errors() -> list[tuple[Advice, list[re.Pattern[bytes]]]]:
    return [(row, [re.compile(pattern.encode().lower()) for pattern in row.patterns]) for row in table().values()]
