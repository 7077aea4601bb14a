"""Keeps this machine's paths out of a matrix, which people publish."""

import re
import sys
from functools import cache
from pathlib import Path

_PACKAGE_PARENT = str(Path(__file__).parents[2])


def without_paths(text: str) -> str:
    """Shortens paths of modules to what follows their import root, and the home folder to `~`."""
    return _pattern().sub(lambda match: "~" if match["home"] else "", text) if text else text


@cache
def _pattern() -> re.Pattern[str]:
    roots = sorted({root for root in (*sys.path, _PACKAGE_PARENT) if len(Path(root).parts) > 1}, key=len, reverse=True)
    home = r"(?:/home|/Users|[A-Za-z]:[\\/]+Users)[\\/]+[^\\/\n\"']+|(?<![\w.])/root\b"
    return re.compile(rf"(?:{'|'.join(map(re.escape, roots))})[\\/]|(?P<home>{home})")
