"""The list of ops, kept in a file so that pytest can plan a run without importing torch."""

from functools import cache
from pathlib import Path

import msgspec

PATH = Path(__file__).with_name("catalogue.json")
BASE_FAMILIES = ("opinfo", "models")
"""The case families that call an op in the ordinary way. The others vary their cases."""


class Listing(msgspec.Struct, frozen=True, omit_defaults=True):
    """One op's category, and the dtypes in which it can be tested forward and backward."""

    category: str
    forward: list[str]
    backward: list[str] = []
    exact: bool = False
    """It does no arithmetic that rounds: it moves, selects or compares."""
    source: str = "opinfo"


@cache
def catalogue() -> dict[str, Listing]:
    """Returns every op of the ops suite, by name."""
    return msgspec.json.decode(PATH.read_bytes(), type=dict[str, Listing])
