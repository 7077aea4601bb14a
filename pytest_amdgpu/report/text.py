"""Keeps a driver's or a test's text from being taken for markup or for commands."""

import os
import re
import shlex
import subprocess

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def printable(text: str) -> str:
    """One line that can't move a terminal's cursor."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", " ", _COLOUR.sub("", text))


def markdown_text(text: str) -> str:
    """One line, fit for a table's cell, that makes no link, mention, emoji, formula or HTML."""
    return _escaped(printable(text).strip())


def _escaped(line: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]#|!~$]|^[-+=]", r"\\\g<0>", line)
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # GitHub finds addresses and mentions after it has undone the escapes, so they are split by an invisible joiner.
    return re.sub(r"(?i):(?=//)|@|\bwww(?=\.)", "\\g<0>&#8288;", escaped)


def markdown_with_code(text: str) -> str:
    """Escapes a text as `markdown_text` does, but shows what stands between two backticks as code."""
    # A bar would end a table's cell, and a backslash would undo its escape.
    pieces = re.split(r"(?<!`)(`[^`|\\<]+`)(?!`)", printable(text).strip())
    return "".join(piece if place % 2 else _escaped(piece) for place, piece in enumerate(pieces))


def command_line(*words: object) -> str:
    """Quoted for this system's shell."""
    texts = list(map(str, words))
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)


def counted(number: int, noun: str) -> str:
    """Words a number with its noun, in the singular or the plural."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
