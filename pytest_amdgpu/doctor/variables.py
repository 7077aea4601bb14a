"""The environment variables that the doctor knows. variables.json names its sources."""

from pathlib import Path

import msgspec


class _Variables(msgspec.Struct, frozen=True):
    collected: list[str]
    invented: list[str]


VARIABLES = msgspec.json.decode(Path(__file__).with_name("variables.json").read_bytes(), type=_Variables)
