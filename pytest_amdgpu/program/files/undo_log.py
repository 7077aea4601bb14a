"""The log of what a program does to files that were there before it, with all that is needed to undo it."""

import contextlib
import itertools
import os
import shutil
import stat
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

LARGEST_TO_COPY_FOR_APPEND = 64 << 20
"""Of a larger file that is opened for appending, only the length is noted."""
LARGEST_TO_COPY_FOR_UPDATE = 8 << 30
"""A larger file that is opened for reading and writing is a dataset, so the program is stopped instead."""

_UNFINISHED = ".original"  # while the program runs, so that its own `**/*.pt` does not find our copies
_README = """\
`pytest-amdgpu check` ran a program in {cwd}, and kept here what the program changed.

originals/  The files as they were before the run. If their names end in .original, the check itself was killed.
written/    If the program was stopped: its own versions of the files that were put back.
log.txt     Each change, in order. Paths that are not in the program's folder are kept under outside/.

Nothing ever deletes this folder. Delete it when you need none of it.
"""

Identity = tuple[int, int] | Path


class CannotKeep(Exception):
    """An original would be lost, so the program must be stopped before the change."""


class FileChanges(msgspec.Struct, frozen=True):
    """What a run did to files. Paths are relative to the program's folder where they are inside it."""

    folder: str = ""
    """Where the kept files are. It is empty if nothing had to be kept."""
    kept: list[str] = []
    """Replaced or deleted, with the original in `originals`."""
    moved: list[str] = []
    restored: list[str] = []
    not_restored: list[str] = []
    """Each with the reason. The original is in `originals`."""
    set_aside: list[str] = []
    """The program's own versions, in `written`."""
    new: list[str] = []


@dataclass
class _Entry:
    change: Literal["overwritten", "appended to", "deleted", "deleted folder", "moved"]
    path: Path
    before: os.stat_result
    original: Path | None = None
    moved_to: Path | None = None
    has_happened: bool = True
    """False for a move, until the file has been seen in its new place."""


class UndoLog:
    """Saves the originals of the files that a program changes, so that they can be put back.

    It is told of each change just before it happens, and is not told whether the change then succeeds.
    """

    def __init__(self, parent: Path, cwd: Path) -> None:
        """The log makes a folder of its own in `parent`, once it has something to keep."""
        self._parent, self._cwd = parent.resolve(), cwd.resolve()
        self._folder: Path | None = None
        self._entries: list[_Entry] = []
        self._unconfirmed: dict[Identity, _Entry] = {}
        self._new_paths: set[Path] = set()
        self._old: set[Identity] = set()
        """Earlier files that may turn up under a new path."""
        self._copied: set[Identity] = set()
        self._appended: set[Identity] = set()
        self._lock = threading.Lock()
        self._is_closed = False

    def before(self, change: str, *paths: str) -> None:
        """`change` is write, update, append, create, link, delete or move. The paths are absolute."""
        follows_links = change in ("write", "update", "append")
        resolved = [_without_links(path) if follows_links else _without_links_above(path) for path in paths]
        with self._lock:
            if self._is_closed or "__pycache__" in resolved[-1].parts:
                return
            self._confirm_moves()
            if self._folder and change != "create" and any(self._holds_originals(path) for path in resolved):
                raise CannotKeep(
                    f"it was about to change {self._shown(resolved[0])}, where the originals of its files are kept. "
                    "Give --amd-report a folder that the program leaves alone."
                )
            try:
                if follows_links:
                    self._write(change, *resolved)
                else:
                    getattr(self, f"_{change}")(*resolved)
            except OSError as error:
                raise CannotKeep(
                    f"the original of {self._shown(resolved[-1])} could not be kept in {self._shown(self._parent)}: "
                    f"{error.strerror or error}. Free some space, or give --amd-report another folder."
                ) from None

    def _holds_originals(self, path: Path) -> bool:
        return bool(self._folder and (path.is_relative_to(self._folder) or self._folder.is_relative_to(path)))

    # The changes

    def _create(self, path: Path) -> None:
        if not _status(path):
            self._new_paths.add(path)

    def _link(self, source: Path, path: Path) -> None:
        if (found := _status(source)) and self._is_old(source):
            self._old.add(_identity(source, found))
        self._create(path)

    def _write(self, how: str, path: Path) -> None:
        if not (found := _status(path)):
            return self._create(path)
        identity = _identity(path, found)
        if not _is_on_a_disk(path, found) or identity in self._copied or not self._is_old(path):
            return None
        if not os.access(path, os.W_OK):  # the program's own attempt will fail
            return None
        if how == "append" and found.st_size > LARGEST_TO_COPY_FOR_APPEND:
            if identity not in self._appended:
                self._appended.add(identity)
                self._add(_Entry("appended to", path, found))
            return None
        if how == "update" and found.st_size > LARGEST_TO_COPY_FOR_UPDATE:
            raise CannotKeep(
                f"it was about to open {self._shown(path)} for writing, and a file of over "
                f"{LARGEST_TO_COPY_FOR_UPDATE >> 30} GiB is too large to keep a copy of. Open it for reading only, "
                'as `numpy.memmap(..., mode="r")` does, or check with a smaller one.'
            )
        self._add(_Entry("overwritten", path, found, self._copy(path)))
        return self._copied.add(identity)

    def _delete(self, path: Path) -> None:
        if not (found := _status(path)) or not self._is_old(path):
            return
        if stat.S_ISDIR(found.st_mode):
            self._add(_Entry("deleted folder", path, found))
        elif stat.S_ISLNK(found.st_mode):
            self._add(_Entry("deleted", path, found, self._copy(path)))
        elif stat.S_ISREG(found.st_mode):
            original = self._place_for("originals", path, _UNFINISHED)
            try:
                os.link(path, original)
            except OSError:  # another disk, or one with no hard links
                original = self._copy(path)
            self._add(_Entry("deleted", path, found, original))

    def _move(self, source: Path, path: Path) -> None:
        found, replaced, destination = _status(source), _status(path), _status(path.parent)
        if not found or not destination or found.st_dev != destination.st_dev:
            return  # it fails, and `shutil.move` then copies and deletes
        is_folder = stat.S_ISDIR(found.st_mode)
        if replaced and (
            _identity(path, replaced) == _identity(source, found)
            or (stat.S_ISDIR(replaced.st_mode) and (not is_folder or any(path.iterdir())))
        ):
            return  # it fails, or does nothing; but Windows does let a folder replace a file
        is_old = self._is_old(source)
        if replaced and self._is_old(path):
            self._delete(path)
            self._old.add(_identity(path, replaced))
        if is_old or (is_folder and self._has_changes_under(source)):
            self._add(_Entry("moved", source, found, moved_to=path, has_happened=False))
            self._unconfirmed[_identity(source, found)] = self._entries[-1]
        if is_old:
            self._old.add(_identity(source, found))
        if is_folder:
            inside = {path / new.relative_to(source) for new in self._new_paths if new.is_relative_to(source)}
            self._new_paths = {new for new in self._new_paths if not new.is_relative_to(path)} | inside
        if not is_old:
            self._new_paths.add(path)

    def _has_changes_under(self, folder: Path) -> bool:
        return any((entry.moved_to or entry.path).is_relative_to(folder) for entry in self._entries)

    def _confirm_moves(self) -> None:
        """This can't wait for the end, by when the disk may have given a deleted file's number to another."""
        for identity, entry in list(self._unconfirmed.items()):
            if entry.moved_to and (found := _status(entry.moved_to)) and _identity(entry.moved_to, found) == identity:
                self._unconfirmed.pop(identity).has_happened = True

    def _is_old(self, path: Path) -> bool:
        """Whether it was there before the program. What lies in a new folder is new, unless it was moved there."""
        for place in (path, *path.parents):
            if self._old and (found := _status(place)) and _identity(place, found) in self._old:
                return True
            if place in self._new_paths:
                return False
        return True

    # Keeping

    def _add(self, entry: _Entry) -> None:
        where = f" to {entry.moved_to}" if entry.moved_to else ""
        length = f", from {entry.before.st_size} bytes" if entry.change == "appended to" else ""
        self._note(f"{entry.change}: {entry.path}{where}{length}")
        self._entries.append(entry)

    def _note(self, line: str) -> None:
        with (self._own_folder() / "log.txt").open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"{line}\n")

    def _own_folder(self) -> Path:
        if not self._folder:
            self._parent.mkdir(parents=True, exist_ok=True)
            # Only its owner can read it, and git ignores it, since an original may hold a password.
            self._folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self._parent))
            (self._folder / ".gitignore").write_text("*\n")
            (self._folder / "README.txt").write_text(_README.format(cwd=self._cwd), "utf-8", "backslashreplace")
        return self._folder

    def _place_for(self, kind: str, path: Path, suffix: str = "") -> Path:
        """A free name in our folder. A path that has had several files gets `originals-2` and so on."""
        is_inside = path.is_relative_to(self._cwd)
        relative = path.relative_to(self._cwd) if is_inside else Path("outside", *path.parts[1:])
        for number in itertools.count(1):
            plain = self._own_folder() / (kind if number == 1 else f"{kind}-{number}") / relative
            place = plain.with_name(plain.name + suffix) if len(os.fsencode(plain.name)) < 240 else plain
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                place.parent.mkdir(parents=True, exist_ok=True)
                if not _status(place) and not _status(plain):
                    return place
        raise AssertionError

    def _copy(self, path: Path) -> Path:
        """A copy that is cut short never has the name of an original."""
        draft, original = self._own_folder() / "partial-copy", self._place_for("originals", path, _UNFINISHED)
        try:
            shutil.copy2(path, draft, follow_symlinks=False)
            return draft.replace(original)
        finally:
            draft.unlink(missing_ok=True)

    # Ending

    def keep(self) -> FileChanges:
        """For a program that has ended by itself: its changes stand, and the originals that it destroyed stay here."""
        kept, moved, seen = [], [], set()
        # Of one file's entries the copy comes first, since a hard link changes along with the file.
        for entry in sorted(self._close(), key=lambda entry: entry.change != "overwritten"):
            if entry.moved_to:
                moved.append(f"{self._shown(entry.path)} to {self._shown(entry.moved_to)}")
            elif entry.original:
                identity = _identity(entry.path, entry.before)
                if identity in seen or _starts_with(entry.path, entry.original):
                    _discard(entry.original)
                else:
                    kept.append(self._shown(entry.path))
                    seen.add(identity)
                    _finish(entry)
        return self._summary(FileChanges(kept=kept, moved=moved))

    def undo(self, clears_new: bool = False) -> FileChanges:
        """For a program that we have stopped. Its processes must have ended.

        `clears_new` also sets aside the new files in its folder, for a program that is about to be run again.
        """
        changes = FileChanges()
        for entry in reversed(self._close()):
            try:
                if self._undo(entry, changes.set_aside):
                    changes.restored.insert(0, self._shown(entry.path))
                if entry.original:
                    _discard(entry.original)
            except OSError as error:
                changes.not_restored.append(f"{self._shown(entry.path)} ({error.strerror or error})")
                _finish(entry)
        changes.restored[:] = dict.fromkeys(changes.restored)
        for path in self._outermost_new() if clears_new else ():
            if path.is_relative_to(self._cwd):  # outside it are caches, such as downloaded models
                with contextlib.suppress(OSError):
                    shutil.move(path, self._place_for("written", path))
                    changes.set_aside.append(self._shown(path))
        return self._summary(changes)

    def _close(self) -> list[_Entry]:
        with self._lock:
            self._is_closed = True
            self._confirm_moves()
            return [entry for entry in self._entries if entry.has_happened]

    def _undo(self, entry: _Entry, set_aside: list[str]) -> bool:
        """Returns whether there was anything to undo."""
        path, now = entry.path, _status(entry.path)
        if entry.change == "deleted folder" and now and stat.S_ISDIR(now.st_mode):
            return False
        if entry.moved_to and stat.S_ISDIR(entry.before.st_mode) and not _status(entry.moved_to):
            return False  # a folder of the program's own, which it has deleted since
        if entry.change == "appended to":
            return self._cut_back(entry, set_aside)
        if entry.original and _is_same(path, entry.original):
            return False
        if entry.change == "overwritten" and entry.original and now and stat.S_ISREG(now.st_mode):
            # In place, for the sake of hard links and owners. The original matters more than the program's version.
            with contextlib.suppress(OSError):
                shutil.copy2(path, self._place_for("written", path))
                set_aside.append(self._shown(path))
            path.chmod(now.st_mode | stat.S_IWUSR)
            shutil.copy2(entry.original, path)
            return True
        if now:
            shutil.move(path, self._place_for("written", path))
            set_aside.append(self._shown(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        if source := entry.moved_to or entry.original:
            shutil.move(source, path)
        else:
            path.mkdir()
            path.chmod(stat.S_IMODE(entry.before.st_mode))
        return True

    def _cut_back(self, entry: _Entry, set_aside: list[str]) -> bool:
        path, length = entry.path, entry.before.st_size
        if path.stat().st_size == length:
            return False
        with path.open("r+b") as file, self._place_for("written", path, ".appended").open("wb") as tail:
            file.seek(length)
            shutil.copyfileobj(file, tail)
            file.truncate(length)
        os.utime(path, ns=(entry.before.st_atime_ns, entry.before.st_mtime_ns))
        set_aside.append(self._shown(path))
        return True

    def _outermost_new(self) -> list[Path]:
        new = {path for path in self._new_paths if _status(path) and not self._is_old(path)}
        new -= {entry.path for entry in self._entries}
        return sorted(path for path in new if new.isdisjoint(path.parents) and not self._holds_originals(path))

    def _summary(self, changes: FileChanges) -> FileChanges:
        outermost = self._outermost_new()
        changes.new[:] = [self._shown(path) for path in outermost if not _is_temporary(path, self._cwd)]
        if not self._folder:
            return changes
        for folder, _, _ in os.walk(self._folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)  # if it is empty
        if not (changes.kept or changes.moved or changes.restored or changes.not_restored or changes.set_aside):
            shutil.rmtree(self._folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._parent.rmdir()
            return changes
        with contextlib.suppress(OSError):
            self._note("\n".join(["", *(f"put back: {path}" for path in changes.restored)]))
            self._note("\n".join(f"new: {path}" for path in outermost))
        return msgspec.structs.replace(changes, folder=self._shown(self._folder))

    def _shown(self, path: Path) -> str:
        shown = path.relative_to(self._cwd) if path.is_relative_to(self._cwd) else path
        return os.fsencode(shown.as_posix()).decode(errors="replace")


def _status(path: Path) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        return path.lstat()
    return None


def _identity(path: Path, found: os.stat_result) -> Identity:
    """Some network drives number no files."""
    return (found.st_dev, found.st_ino) if found.st_ino else path


def _without_links(path: str) -> Path:
    with contextlib.suppress(OSError, ValueError):  # Windows refuses a device such as NUL
        return Path(os.path.realpath(path))
    return Path(path)


def _without_links_above(path: str) -> Path:
    folder, name = os.path.split(path.rstrip("/" + os.sep) or path)
    return Path(os.path.normpath(_without_links(folder) / name))


def _is_on_a_disk(path: Path, found: os.stat_result) -> bool:
    """Other processes' shared memory is not ours to put back."""
    return stat.S_ISREG(found.st_mode) and path.parts[1:2] not in (("proc",), ("sys",), ("dev",))


def _is_temporary(path: Path, cwd: Path) -> bool:
    if path.is_relative_to(cwd):
        return False
    return path.parent == Path(tempfile.gettempdir()).resolve() or path.parts[1:2] == ("dev",)


def _is_same(path: Path, original: Path) -> bool:
    if path.is_symlink() or original.is_symlink():
        return path.is_symlink() and original.is_symlink() and os.readlink(path) == os.readlink(original)
    return path.is_file() and path.stat().st_size == original.stat().st_size and _starts_with(path, original)


def _starts_with(path: Path, original: Path) -> bool:
    """Whether all of the original is still there, as after appending."""
    if path.is_symlink() or original.is_symlink():
        return _is_same(path, original)
    with contextlib.suppress(OSError), path.open("rb") as now, original.open("rb") as before:
        return all(now.read(len(block)) == block for block in iter(lambda: before.read(1 << 20), b""))
    return False


def _discard(original: Path) -> None:
    with contextlib.suppress(OSError):
        original.unlink()


def _finish(entry: _Entry) -> None:
    """Gives an original that stays with us its own name."""
    if entry.original:
        with contextlib.suppress(OSError):
            entry.original.rename(entry.original.with_name(entry.path.name))
