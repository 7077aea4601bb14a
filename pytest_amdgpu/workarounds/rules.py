"""The shape of amd-workarounds.json: which calls are rerouted, and how. It is data, and reading it needs no torch."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import read_document, write_atomically
from pytest_amdgpu.numerics.call import Call, Identifier
from pytest_amdgpu.results.document import Environment

FORMAT_VERSION = 1
DEFAULT_FILE = "amd-workarounds.json"
BUILT_IN = "builtin"
"""In place of a file's name, it asks for the built-in workarounds alone."""
ANY_ERROR = "*"

RouteName = Literal[
    "contiguous",
    "channels_last",
    "out_of_place",
    "plain_arguments",
    "common_dtype",
    "float32",
    "float64",
    "no_bfloat16",
    "pieces",
    "formula",
    "decomposition",
    "math_attention",
    "without_miopen",
    "other_blas",
    "cpu",
]
"""In the order in which they are tried."""
ArgumentTest = Literal["true", "false", "none", "negative", "nonzero", "not_one", "not_default", "fractional", "uneven"]
Symptom = Literal["wrong", "raises", "dies", "hangs", "fallback"]
"""`hangs` stands for whatever may reset the GPU. Such a call is never made again."""
Shapes = dict[Identifier, tuple[Annotated[int, Meta(ge=1)], ...]]
Dtype = Annotated[str, Meta(pattern=r"^(bool|(q?u?int|b?float|complex|bits)\d\w*)\Z")]
OpName = Annotated[str, Meta(pattern=r"^\w+::\w+(\.\w+)?\Z")]


class When(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A trigger. A call has to meet every condition that is set."""

    dtypes: tuple[Dtype, ...] = ()
    """The call's dtype is one of these. That is the narrowest float that it has or asks for, or else its first."""
    mixed_with: tuple[Dtype, ...] = ()
    """One operand has one of these dtypes, and another has not."""
    layout: Literal["non_contiguous", "offset"] | None = None
    empty: bool = False
    rank_above: int | None = None
    larger_than: Shapes = {}
    """One of these arguments exceeds this shape on some axis."""
    arguments: dict[Identifier, ArgumentTest] = {}
    raises: str = ""
    """The device's kernel is tried first, and raises this error."""

    def __str__(self) -> str:
        parts = [
            f"it is in {' or '.join(self.dtypes)}" if self.dtypes else "",
            f"it mixes {' or '.join(self.mixed_with)} with another dtype" if self.mixed_with else "",
            {"non_contiguous": "a tensor is not contiguous", "offset": "a tensor has an offset"}.get(self.layout or ""),
            "a tensor is empty" if self.empty else "",
            f"a tensor has over {self.rank_above} dimensions" if self.rank_above is not None else "",
            " or ".join(f"{name} exceeds {list(shape)}" for name, shape in self.larger_than.items()),
            *(f"{name} is {test.replace('_', ' ')}" for name, test in self.arguments.items()),
            {"": "", ANY_ERROR: "the kernel raises"}.get(self.raises, "the kernel raises that error"),
        ]
        return f"when {' and '.join(filter(None, parts))}" if any(parts) else "always"


class Finding(Struct, frozen=True, omit_defaults=True):
    """Why there is a rule."""

    symptom: Symptom
    detail: str
    call: Call
    needs_values: bool = False
    """The call does not fail with made-up values, so it can't show whether the rule is still needed."""


class Rule(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Sends some calls of an op by another route."""

    ops: Annotated[tuple[OpName, ...], Meta(min_length=1)]
    route: RouteName
    when: When = When()
    piece: Shapes = {}
    """For the route `pieces`, the largest shapes that were seen to work."""
    cost: str = ""
    finding: Finding | None = None


class Workarounds(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The rules for one device, with the versions that they were verified on."""

    format_version: int = FORMAT_VERSION
    kind: str = "workarounds"
    backend: str = ""
    """Empty if there is no file, and only the built-in workarounds apply."""
    device: str = ""
    vendor: str = ""
    versions: dict[str, str] = {}
    rules: tuple[Rule, ...] = ()

    @classmethod
    def made_on(cls, environment: Environment, rules: tuple[Rule, ...]) -> "Workarounds":
        backend, device, vendor = environment.backend, environment.device_name, environment.vendor
        return cls(backend=backend, device=device, vendor=vendor, versions=_versions(environment), rules=rules)

    def encoded(self) -> str:
        """As other processes get it."""
        return msgspec.json.encode(self).decode()

    def digest(self) -> str:
        """Equal for rules that have the same effect."""
        effects = [(rule.ops, rule.route, rule.when, rule.piece) for rule in self.rules]
        return hashlib.sha256(msgspec.json.encode(effects)).hexdigest()[:8]

    def require_backend(self, backend: str, file: Path | str) -> None:
        if self.backend and self.backend != backend:
            raise SetupError(
                f"{file} was made for the backend {self.backend!r:.60}, and this is {backend}. "
                "Select that backend, or move the file away and run `pytest-amdgpu fix` on this one."
            )

    def staleness(self, environment: Environment, file: Path | str) -> str:
        """What the user is told if the rules were verified on another device, or on other versions."""
        then = {"the device": self.device, **self.versions}
        now = {"the device": environment.device_name, **_versions(environment)}
        changes = [
            f"{name} was {then[name]}, and is {now[name]}" for name in then if now.get(name, then[name]) != then[name]
        ]
        if not changes or not self.backend:
            return ""
        return f"{file} was verified elsewhere: {'; '.join(changes)}. Run `pytest-amdgpu fix` again."


def _versions(environment: Environment) -> dict[str, str]:
    found = {"torch": environment.torch, "driver": environment.driver, **environment.versions}
    return {name: version for name, version in found.items() if version}


def read_workarounds(path: Path) -> Workarounds:
    """Loads a workarounds file. Raises SetupError, with the file's name and the cause, unless it is valid."""
    workarounds = read_document(path, "workarounds", Workarounds, FORMAT_VERSION, "workarounds file")
    if not workarounds.backend:
        raise SetupError(f"{path} names no backend. Make it again with `pytest-amdgpu fix`.")
    return workarounds


def write_workarounds(path: Path, workarounds: Workarounds) -> None:
    """Each field of a rule gets one line, so that the file is easy to read and to diff."""

    def lines(fields: dict[str, object], indent: str) -> str:
        compact = (msgspec.json.format(msgspec.json.encode(value), indent=0).decode() for value in fields.values())
        return ",\n".join(f'{indent}"{name}": {value}' for name, value in zip(fields, compact, strict=True))

    header = msgspec.to_builtins(workarounds)
    rules = ",".join(f"\n    {{\n{lines(rule, ' ' * 6)}\n    }}" for rule in header.pop("rules"))
    try:
        write_atomically(path, f'{{\n{lines(header, "  ")},\n  "rules": [{rules}\n  ]\n}}\n'.encode())
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}. Give another file to --amd-workarounds.") from None
