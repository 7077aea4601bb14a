"""The lock of a GPU that several processes share, where one's hang or fault can end the work of them all."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock

_POLL_SECONDS = 0.005


class DeviceLock:
    """Coordinates the processes that share a GPU, and tells each of the others' hangs and resets."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._troubles = folder, folder / "troubles"
        self._resets = folder / "resets"
        self._troubles.mkdir(parents=True, exist_ok=True)
        self._resets.mkdir(exist_ok=True)
        self._lock_on = cache(self._new_lock)  # only the same object may be taken twice
        self._own_troubles = self._own_resets = 0
        self._before_last_job = self._survived = self._of_others()
        """How many troubles of the others are known to have left this process's device working."""

    @contextmanager
    def shared(self) -> Iterator[None]:
        with ExitStack() as held:
            with self._holding("entrance"):
                held.enter_context(self._holding(f"busy-{os.getpid()}"))
            self._before_last_job = self._of_others()
            yield

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Waits for the others' jobs to end, and keeps them from starting more."""
        with ExitStack() as held:
            held.enter_context(self._holding("entrance"))
            for path in self._folder.glob("busy-*"):
                held.enter_context(self._holding(path.name))
            yield

    def note_trouble(self, is_a_reset: bool) -> None:
        """Call it with the lock held, so that the next exclusive holder knows of it."""
        self._own_troubles += 1
        (self._troubles / f"{os.getpid()}-{self._own_troubles}").touch()
        if is_a_reset:
            self._own_resets += 1
            (self._resets / f"{os.getpid()}-{self._own_resets}").touch()

    def resets_of_others(self) -> int:
        return len(os.listdir(self._resets)) - self._own_resets

    def note_that_the_device_works(self) -> None:
        self._survived = self._before_last_job

    def others_had_trouble(self) -> bool:
        return self._of_others() > self._survived

    def _of_others(self) -> int:
        return len(os.listdir(self._troubles)) - self._own_troubles

    def _holding(self, name: str) -> AbstractContextManager[object]:
        return self._lock_on(name).acquire(poll_interval=_POLL_SECONDS)

    def _new_lock(self, name: str) -> BaseFileLock:
        return FileLock(self._folder / name)  # the system lets go of it if its holder dies
