"""Reads files as people save them, and writes them so that none is ever half there."""

import contextlib
import itertools
import json
import os
import re
import stat
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from pytest_amdgpu.base.errors import SetupError

MOST_BYTES = 48 << 20
MOST_COMMAS, MOST_BRACKETS = 2_000_000, 1_000_000
"""Each can cost 200 bytes once parsed, so a limit on the size alone would not keep memory modest."""
MOST_NESTING = 64

_T = TypeVar("_T")
_CONFLICT_MARKER = re.compile(r"^(<{7}|>{7}|\|{7})( |\r?$)|^={7}\r?$", re.MULTILINE)
_LONGEST_TO_PARSE_AGAIN = 8 << 20
_RESTORE = "Restore it from version control, or make it again."


class _Header(msgspec.Struct):
    format_version: Any = None
    kind: Any = "matrix"  # the one kind of file that does not say what it is


class _DuplicateKey(Exception):
    pass


def decode_text(data: bytes, errors: str = "replace") -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def read_text(path: Path, what: str) -> str:
    """Loads a user's text file however it was saved, or raises SetupError with the cause.

    `what` names the kind of file in errors.
    """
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
    if data.count(b",") > MOST_COMMAS or data.count(b"[") + data.count(b"{") > MOST_BRACKETS:
        limits = f"{MOST_COMMAS:,} commas or {MOST_BRACKETS:,} opening brackets"
        raise SetupError(f"{path} has more than {limits}, which no {what} has. Check the path.")
    try:
        return decode_text(data, "strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Check that it is the {what}, and save it as UTF-8."
        ) from None


def read_document(path: Path, kind: str, type: type[_T], newest: int, what: str = "") -> _T:
    """Reads one of our own versioned files, and refuses another kind or a later format. `what` names it in errors."""
    what = what or kind
    data = _checked_json(path, what).encode()  # one emoji makes a str four times as large
    header = _convert(data, path, what, _Header)
    if header.format_version is None:
        raise SetupError(f"{path} is not a {what}: it has no format_version. Check the path.")
    if header.kind != kind:
        found = header.kind if re.fullmatch("[a-z]+", str(header.kind)) else repr(header.kind)
        raise SetupError(f"{path} is a {found:.40}, not a {what}. Check the path.")
    version = header.format_version
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise SetupError(f"{path}: format_version {version!r:.40} is not a version number. {_RESTORE}")
    if version > newest:
        raise SetupError(
            f"{path} has format_version {version}, and this release reads up to {newest}. Upgrade pytest-amdgpu."
        )
    return _convert(data, path, what, type)


def _convert(data: bytes, path: Path, what: str, type: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=type)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is not a valid {what}: {error}. Check the path, or correct the file.") from None


def _checked_json(path: Path, what: str) -> str:
    text = read_text(path, what)

    def refusal(position: int, problem: str) -> SetupError:
        line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
        return SetupError(f"{path}, line {line}, column {column}: {problem}")

    def refuse(constant: str) -> NoReturn:
        raise SetupError(f"{path} holds {constant}, which JSON does not allow. Write a number or null.")

    if not text or text.isspace():
        raise SetupError(f"{path} is empty, so it is no {what}. {_RESTORE}")
    try:
        # msgspec, which reads the values afterwards, names no line and lets a duplicate key pass.
        outline = json.loads(
            text, object_pairs_hook=_object_depth, parse_int=_ignore, parse_float=_ignore, parse_constant=refuse
        )
        too_deep = _depth(outline) > MOST_NESTING
    except RecursionError:
        too_deep = True
    except json.JSONDecodeError as error:
        if marker := _CONFLICT_MARKER.search(text):
            raise refusal(marker.start(), "a merge-conflict marker. Resolve the conflict.") from None
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise refusal(error.pos, f"the {what} is cut short here. {_RESTORE}") from None
        raise refusal(error.pos, f"this is not JSON ({error.msg}). Check that it is the {what}.") from None
    except _DuplicateKey as error:
        key = json.dumps(error.args[0], ensure_ascii=False).encode(errors="backslashreplace").decode()
        problem = f"the key {key:.200} is there twice. Keep one."
        position = _place_of_duplicate(text, key) if len(text) <= _LONGEST_TO_PARSE_AGAIN else None
        raise (refusal(position, problem) if position else SetupError(f"{path}: {problem}")) from None
    if too_deep:
        raise SetupError(f"{path} is nested more than {MOST_NESTING} deep, which no {what} is. Check the path.")
    return text


def _ignore(number: str) -> None:
    return None


def _object_depth(pairs: list[tuple[str, Any]]) -> int:
    """Stands in for the object, which need not be kept."""
    for key, following in itertools.pairwise(sorted(key for key, _ in pairs)):
        if key == following:
            raise _DuplicateKey(key)
    return _depth([value for _, value in pairs])


def _depth(outline: object) -> int:
    if isinstance(outline, list):
        return 1 + max(map(_depth, outline), default=0)
    return outline if type(outline) is int else 0


def _place_of_duplicate(text: str, key: str) -> int | None:
    """The parser tells its hook no position, so the text is parsed again with the position written into the key."""
    places: list[int] = []

    def note(pairs: list[tuple[str, Any]]) -> None:
        places.extend([int(name[1:]) for name, _ in pairs if name.startswith("\0")][1:])

    pattern = rf"{re.escape(key)}(?=\s*:)"
    marked = re.sub(pattern, lambda found: f'"\\u0000{found.start()}"', text)
    with contextlib.suppress(ValueError, RecursionError):  # a later fault
        json.loads(marked, object_pairs_hook=note, parse_int=_ignore, parse_float=_ignore)
    return places[0] if places else None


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
