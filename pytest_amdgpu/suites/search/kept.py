"""The failing cases that the search keeps in the report folder, to try them first next time."""

import re
from pathlib import Path

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import read_document, write_atomically
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.results.document import CellKey

FOLDER = "kept-failures"
_KIND, _VERSION = "list of kept failures", 1
_MOST = 8


class Kept(msgspec.Struct, frozen=True, omit_defaults=True):
    """A shrunk case, as the choices that build it again."""

    choices: dict[str, int | str]
    seed: int = 0
    """That of its tensors' values."""
    around: Call | None = None
    """The known call that it is a variation of."""


class _File(msgspec.Struct):
    kind: str
    format_version: int
    failures: list[Kept]


def path_for(key: CellKey, report: Path) -> Path:
    """Each cell has its own file, so that xdist's workers never write the same one."""
    return report / FOLDER / (re.sub(r"[^\w.]", "-", f"{key.name}.{key.dtype}.{key.phase}") + ".json")


def load(path: Path) -> list[Kept]:
    """The newest first. Raises SetupError if the file is damaged."""
    return read_document(path, _KIND, _File, _VERSION).failures if path.exists() else []


def add(path: Path, failure: Kept) -> None:
    """Saves a failing case at the front of the file.

    Raises SetupError if the file can't be written, or is damaged, in which case it is left as it is.
    """
    failures = [failure, *(other for other in load(path) if other != failure)][:_MOST]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, msgspec.json.format(msgspec.json.encode(_File(_KIND, _VERSION, failures))) + b"\n")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}.") from None
