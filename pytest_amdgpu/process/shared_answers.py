"""Lets the xdist workers on one machine share what the first of them found out."""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from pytest_amdgpu.base.files import write_atomically
from pytest_amdgpu.process.device_lock import DeviceLock

_PREFIX = "pytest-amdgpu-"


@dataclass
class Answer:
    known: bytes = b""


class SharedAnswers:
    """A cache in a temporary folder, which all of a run's processes read and write."""

    def __init__(self, run_id: str | None) -> None:
        """`run_id` is the same in all of a run's processes, and None if there is only one."""
        self._folder = Path(tempfile.gettempdir(), f"{_PREFIX}{run_id}") if run_id else None
        self._own_posts: dict[str, list[bytes]] = {}

    @contextlib.contextmanager
    def answer(self, question: str) -> Iterator[Answer]:
        """Gives the answer if another process has it or is finding it. If not, the block is to fill it in."""
        if self._folder is None:
            yield Answer()
            return
        path = self._folder / _file_name(question)
        with self.lock(question):
            if path.exists():
                yield Answer(path.read_bytes())
            else:
                yield (answer := Answer())
                write_atomically(path, answer.known)

    def lock(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Held by one of the run's processes at a time."""
        if self._folder is None:
            return contextlib.nullcontext()
        self._folder.mkdir(mode=0o700, exist_ok=True)
        return filelock.FileLock(self._folder / f"{_file_name(name)}.lock")  # the system lets go if its holder dies

    def post(self, topic: str, line: bytes) -> None:
        """Adds a line to a list that all of the run's processes can read."""
        if self._folder is None:
            self._own_posts.setdefault(topic, []).append(line)
            return
        with self.lock(topic), (self._folder / _file_name(topic)).open("ab") as file:
            file.write(line + b"\n")

    def posted(self, topic: str) -> list[bytes]:
        if self._folder is None or not (path := self._folder / _file_name(topic)).exists():
            return self._own_posts.get(topic, [])
        with self.lock(topic):
            return path.read_bytes().splitlines()

    def device_lock(self, device: str) -> DeviceLock | None:
        if self._folder is None:
            return None
        self._folder.mkdir(mode=0o700, exist_ok=True)
        return DeviceLock(self._folder / _file_name(device))

    def remove(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def _file_name(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
