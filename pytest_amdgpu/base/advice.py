"""The one table of advice. It needs only the standard library, so any part of the package may use it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]

_COLOURS = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
_FILES = ("advice.json", "common_causes.json")
_LAST_RESORT = "directml-kernel-limit"
_TAKES_INDICES = "gather|scatter|embedding|nll_loss|cross_entropy"
_SIGNS = {
    "override": r"HSA_OVERRIDE_GFX_VERSION",
    "attention": r"scaled_dot_product|(?:flash|efficient)_attention|[Aa][Oo][Tt]riton",
    "indexing": rf"aten::(?:index|{_TAKES_INDICES})|\.(?:index_|{_TAKES_INDICES})\w*\(",
}
"""What in a text is evidence for each of these traits."""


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
    """The cause of an error text that was recognised, and its fix."""

    id: str
    severity: Severity
    cause: str
    fix: str
    quote: str
    """The words that were recognised."""


@cache
def table() -> dict[str, Advice]:
    """Loads all the shipped advice, by id."""
    rows, common = (json.loads(Path(__file__).with_name(name).read_bytes()) for name in _FILES)
    for row in rows:
        row["variants"] = [common[one] if isinstance(one, str) else one for one in row.get("variants", ())]
    return {row["id"]: Advice(**row) for row in rows}


def advice_for(symptom: str) -> Advice | None:
    """Finds the first row of advice that matches a symptom.

    `symptom` holds the name of an op that falls back or fails, or its error.
    """
    return next((row for row in table().values() if row.symptom and re.search(row.symptom, symptom)), None)


def workaround_in(symptom: str, is_blocker: bool = False) -> str:
    """What to do about an op, or "" if nothing is known. For one that fails there is always the CPU."""
    if known := advice_for(symptom):
        return known.fix
    if not is_blocker:
        return ""
    fitting = (row for row in table().values() if row.blocker and re.search(row.blocker, symptom))
    return next(fitting, table()[_LAST_RESORT]).fix


def hint(text: str, context: str = "") -> str:
    """The cause and the fix of a known error, or "" if the text is unknown or already ends in that advice."""
    rows = [table()[found.id] for found in explanations(text)]
    is_advised = any(fix in text for row in rows for fix in (row.fix, *(variant["fix"] for variant in row.variants)))
    found = None if is_advised else likeliest(text, context)
    return f"{found.cause} {found.fix}" if found else ""


def likeliest(text: str, context: str = "") -> Explanation | None:
    """Explains an error by a particular cause only if there is evidence for that cause.

    `context` holds the names of the ops that ran and of the variables that were set.
    """
    if not (found := explanations(text)):
        return None
    # Nearly every program indexes somewhere, so that counts only in the failing call.
    traits = signs_in(text) | (signs_in(context) - {"indexing"})
    for variant in table()[found[0].id].variants:
        if variant["if"] and traits.issuperset(variant["if"]):
            return replace(found[0], cause=variant["cause"], fix=variant["fix"])
    return found[0]


def signs_in(text: str) -> set[str]:
    """The traits of a program that a text gives evidence for."""
    return {name for name, pattern in _SIGNS.items() if re.search(pattern, text)}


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
