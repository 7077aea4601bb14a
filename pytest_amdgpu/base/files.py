"""Reads files as people save them, and writes them so that none is ever half there."""

import codecs
import itertools
import json
import os
import re
import stat
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pytest_amdgpu.base.errors import SetupError

MOST_BYTES = 256 << 20
MOST_NESTING = 64

_T = TypeVar("_T")
# The closing quote is optional, or a string that is never closed would take quadratic time.
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"?'
_TOKEN = re.compile(rf"({_STRING})(\s*:)?|[\[\]{{}}]")
_CONFLICT_MARKER = re.compile(r"^(<{7}|>{7}|\|{7})( |\r?$)|^={7}\r?$", re.MULTILINE)
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_RESTORE = "Restore it from version control, or make it again."


class _Header(msgspec.Struct):
    format_version: Any = None
    kind: Any = "matrix"  # the one kind of file that does not say what it is


class _DuplicateKey(Exception):
    pass


def decode_text(data: bytes, errors: str = "replace") -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes, with or without a byte order mark."""
    for mark, encoding in _ENCODINGS:
        if data.startswith(mark):
            return data.decode(encoding, errors)
    if len(data) > 1 and data[:2].count(0) == 1:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors)
    return data.decode("utf-8-sig", errors)


def read_text(path: Path, what: str) -> str:
    """`what` names the kind of file in errors."""
    too_large = SetupError(f"{path} is larger than {MOST_BYTES >> 20} MiB, which no {what} is. Check the path.")
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise SetupError(f"{path} is a folder. Give the {what} file itself.")
        if status.st_size > MOST_BYTES:
            raise too_large
        with path.open("rb") as file:
            data = file.read(status.st_size or MOST_BYTES + 1)  # a pipe has no size
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SetupError(f"cannot read the {what} {path}: {cause}. Check the path.") from None
    if len(data) > MOST_BYTES:
        raise too_large
    try:
        return decode_text(data, "strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Check that it is the {what}, and save it as UTF-8."
        ) from None


def read_json(path: Path, what: str, type: type[_T]) -> _T:
    return _convert(_checked_json(path, what), path, what, type)


def read_document(path: Path, kind: str, type: type[_T], newest: int) -> _T:
    """Reads one of our own versioned files, and refuses another kind or a later format."""
    text = _checked_json(path, kind)
    header = _convert(text, path, kind, _Header)
    if header.format_version is None:
        raise SetupError(f"{path} is not a {kind}: it has no format_version. Check the path.")
    if header.kind != kind:
        raise SetupError(f"{path} is a {header.kind!s:.40}, not a {kind}. Check the path.")
    version = header.format_version
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise SetupError(f"{path}: format_version {version!r:.40} is not a version number. {_RESTORE}")
    if version > newest:
        raise SetupError(
            f"{path} has format_version {version}, and this release reads up to {newest}. Upgrade pytest-amdgpu."
        )
    return _convert(text, path, kind, type)


def _convert(text: str, path: Path, what: str, type: type[_T]) -> _T:
    try:
        return msgspec.json.decode(text, type=type)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is not a valid {what}: {error}. Check the path, or correct the file.") from None


def _checked_json(path: Path, what: str) -> str:
    text = read_text(path, what)

    def refusal(position: int, problem: str) -> SetupError:
        line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
        return SetupError(f"{path}, line {line}, column {column}: {problem}")

    if not text.strip():
        raise SetupError(f"{path} is empty, so it is no {what}. {_RESTORE}")
    try:
        json.loads(text, object_pairs_hook=_refuse_duplicates, parse_int=len, parse_float=len)
    except json.JSONDecodeError as error:
        if marker := _CONFLICT_MARKER.search(text):
            raise refusal(marker.start(), "a merge-conflict marker. Resolve the conflict.") from None
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise refusal(error.pos, f"the {what} is cut short here. {_RESTORE}") from None
        raise refusal(error.pos, f"this is not JSON ({error.msg}). Check that it is the {what}.") from None
    except (_DuplicateKey, RecursionError):
        raise refusal(*next(_structure_problems(text))) from None
    if _nesting(text) > MOST_NESTING:
        raise refusal(*next(_structure_problems(text)))
    return text


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise _DuplicateKey


def _nesting(text: str) -> int:
    brackets = re.sub(rf'{_STRING}|[^"\[\]{{}}]+', "", text)
    return max(itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)


def _structure_problems(text: str) -> Iterator[tuple[int, str]]:
    """Finds the place of a fault that the parser reports without one."""
    open_keys: list[set[str]] = []
    for token in _TOKEN.finditer(text):
        if token[0] in "[{":
            open_keys.append(set())
            if len(open_keys) > MOST_NESTING:
                yield token.start(), f"it is nested more than {MOST_NESTING} deep, which no file of ours is."
        elif token[0] in "]}":
            open_keys.pop()
        elif token[2]:
            if (key := json.loads(token[1])) in open_keys[-1]:
                yield token.start(), f"the key {token[1]:.200} is there twice. Keep one."
            open_keys[-1].add(key)


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whole, even after a power cut."""
    write_together({path: content})


def write_together(files: Mapping[Path, bytes]) -> None:
    """Replaces all of the files or, if the disk is full or one is open in another program, none."""
    contents = {Path(os.path.realpath(path)): content for path, content in files.items()}  # a link stays a link
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in contents}
    try:
        for path, draft in drafts.items():
            with draft.open("wb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path in drafts if sys.platform == "win32" else ():
            if path.exists():
                path.replace(path)  # Windows refuses this too while the file is open
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
