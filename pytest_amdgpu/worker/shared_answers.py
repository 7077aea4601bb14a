"""Lets the xdist workers on one machine share what the first of them found out."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_PREFIX = "pytest-amdgpu-"
_WAIT_SECONDS = 600


@dataclass
class Answer:
    known: bytes = b""


class SharedAnswers:
    def __init__(self, run_id: str | None) -> None:
        """`run_id` is the same in all of a run's processes, and None if there is only one."""
        self._folder = Path(tempfile.gettempdir(), f"{_PREFIX}{run_id}") if run_id else None

    @contextlib.contextmanager
    def answer(self, question: str) -> Iterator[Answer]:
        """Gives the answer if another process has it or is finding it. If not, the block is to fill it in."""
        if self._folder is None:
            yield Answer()
            return
        self._folder.mkdir(mode=0o700, exist_ok=True)
        path = self._folder / hashlib.sha256(question.encode()).hexdigest()[:16]
        claim = path.with_suffix(".claim")
        try:
            with claim.open("x") as file:
                file.write(str(os.getpid()))
        except FileExistsError:
            yield Answer(_wait_for(path, claim))
            return
        answer = Answer()
        try:
            yield answer
        finally:
            draft = path.with_suffix(".draft")
            draft.write_bytes(answer.known)
            draft.replace(path)

    def remove(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def _wait_for(path: Path, claim: Path) -> bytes:
    import psutil

    deadline = time.monotonic() + _WAIT_SECONDS
    with contextlib.suppress(OSError):
        while not path.exists() and time.monotonic() < deadline:
            if (owner := claim.read_text()) and not psutil.pid_exists(int(owner)):
                break
            time.sleep(0.05)
        return path.read_bytes()
    return b""
