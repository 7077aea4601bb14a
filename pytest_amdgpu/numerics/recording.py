"""The file of recorded calls, which `record` writes, `--amd-calls` reads, and the corpus is stored as."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from pytest_amdgpu.base.files import read_document, write_atomically
from pytest_amdgpu.numerics.call import Call

FORMAT_VERSION = 1
KIND = "recording"
MOST_CALLS = 25_000
"""A file with more could pass the limits of `read_document`."""


class RecordedCall(Struct, frozen=True, omit_defaults=True):
    """A distinct call, and who made it."""

    call: Call
    models: tuple[Annotated[str, Meta(max_length=200)], ...] = ()
    """The models that make exactly this call, such as `timm/resnet50`. A program's recording names none."""


class Recording(Struct, frozen=True, kw_only=True):
    """Distinct calls with no data, the most important first."""

    format_version: int = FORMAT_VERSION
    kind: str = KIND
    versions: dict[str, str] = {}
    """Those of the packages that made the calls."""
    calls: Sequence[RecordedCall]

    def encode(self) -> bytes:
        """JSON with one call on each line, so that it can be read, compared and cut down by hand."""
        header = msgspec.json.encode(Recording(versions=self.versions, calls=[])).removesuffix(b"]}")
        return header + b"\n" + b",\n".join(map(msgspec.json.encode, self.calls)) + b"\n]}\n"


def read_recording(path: Path) -> Recording:
    """Loads a file of recorded calls. Raises SetupError, with the cause, for any other file."""
    return read_document(path, KIND, Recording, FORMAT_VERSION)


def write_recording(path: Path, recording: Recording) -> None:
    """Replaces the file whole, or not at all."""
    write_atomically(path, recording.encode())
