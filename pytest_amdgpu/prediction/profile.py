"""What is known of a device's routing, in a form that the simulated device can follow."""

import re
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

DIRECTML = Path(__file__).with_name("directml.json")
Effect = Literal["raises", "unsupported", "crash", "timeout", "mismatch", "fallback", "unknown", "warning"]
HAS_NAN, LONGER_THAN, CHANGED = "an input has a NaN", "an input has an axis longer than {}", "{} is not its default"
AXIS_ABOVE, INCLUDES = r"(\w+\.shape\[-?\d\] is above \d+)", r"(\w+ includes \d+)"
"""Patterns for conditions on one named argument, such as `query.shape[-1] is above 256`."""
PLANTED_AS = {
    HAS_NAN: "nan",
    "an input has an infinity": "inf",
    "an input has tiny values": "tiny",
    "an input is far from zero": "far",
    "an input is a slice with an offset": "offset",
    "it works in place": "inplace",
    "it has out=": "out",
    "it writes into a view": "into_view",
    "inference_mode is on": "inference",
    "a target is ignored": "ignored",
}
"""Conditions of rules that the simulated device also has for planted faults, with their names there."""


class Rule(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an overload does for the inputs that have all of some features."""

    op: str
    when: tuple[str, ...]
    effect: Effect
    message: str = ""
    error: str = "RuntimeError"
    """The class of the exception."""
    fallback_ops: tuple[str, ...] = ()
    fix: str = ""
    """The workaround, if it is not the one that the table of advice has."""

    @property
    def condition(self) -> str:
        *first, last = [re.sub(r", (but .*)", r" (\1)", feature) for feature in self.when] or [""]
        return f" when {', '.join(first)} and {last}" if first else last and f" when {last}"


class Profile(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Describes which calls a device runs, refuses, dies of or hands to the CPU."""

    name: str
    backend: str
    torch: str
    arch: str = ""
    memory_bytes: int | None = None
    warning: str
    """The text of a fallback's warning, with `{op}` for the overload."""
    fatal_dtypes: dict[str, Rule] = {}
    """What merely having a tensor of a dtype does."""
    autocast: Rule | None = None
    inference_mode: Rule | None = None
    """What a view of an ordinary tensor, such as a weight, does in that mode."""
    surface: dict[str, Rule | None] = {}
    """What becomes of the uses of a tensor that are no kernel, such as `Tensor.data_ptr`. None if it works."""
    rules: list[Rule] = []
    kernels: list[str] = []
    """The overloads that the backend has a kernel for. This and the next four are from its dispatcher."""
    fallbacks: list[str] = []
    missing: list[str] = []
    """Those that fall back, and have no CPU kernel either."""
    composites: list[str] = []
    composite_fallbacks: dict[str, list[str]] = {}
    """The fallbacks that a composite overload was seen to reach."""
    measured: dict[str, list[str]] = {}
    """For a profile made from a matrix: the dtypes in which each overload ran."""


@cache
def directml() -> Profile:
    """Loads the shipped profile of torch-directml."""
    return msgspec.json.decode(DIRECTML.read_bytes(), type=Profile)


def encode(profile: Profile) -> bytes:
    """One rule or op a line, so that a change reads well in a diff."""

    def line(value: object) -> bytes:
        return msgspec.json.format(msgspec.json.encode(value), indent=0)

    def block(value: object) -> bytes:
        if isinstance(value, list):
            return b"[\n%s\n]" % b",\n".join(map(line, value))
        if isinstance(value, dict) and "effect" not in value:
            return b"{\n%s\n}" % b",\n".join(b"%s: %s" % (line(key), line(part)) for key, part in value.items())
        return line(value)

    fields = msgspec.to_builtins(profile).items()
    return b"{%s}\n" % b",\n".join(b"%s: %s" % (line(name), block(value)) for name, value in fields)
