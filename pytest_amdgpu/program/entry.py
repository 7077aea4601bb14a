"""What happens in each of the program's Python processes before its first line. It needs only the standard library.

The program is started as `python` would start it. We import neither torch nor a GPU's runtime before it does, so the
variables that it sets at its top have their effect.
"""

import atexit
import contextlib
import importlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from pytest_amdgpu.base.import_hooks import after_import
from pytest_amdgpu.prediction.stand_in import offer_torch_directml
from pytest_amdgpu.program import exec_entry
from pytest_amdgpu.program.files import audit

# The program's processes talk to `check` through a temporary folder, and make these files in it.
STOP = "stop"
"""Asks the guardian to stop the program."""
ENDED = "ended"
"""The program has come to its own end, whatever its exit status turns out to be."""
NOT_ATTACHED = "not-attached"
"""Says why a process that has imported torch could not be checked."""
_ENDING_SECONDS = 60

_FOLDER, _MODULES, _IMITATES, _IS_STARTED = (
    f"PYTEST_AMDGPU_PROGRAM_{name}" for name in ("FOLDER", "MODULES", "IMITATES", "IS_STARTED")
)
_exit_at_once = os._exit


def variables_for(folder: Path, backend_modules: Sequence[str], imitates: str) -> dict[str, str]:
    """Returns the environment variables that put each of the program's Python processes under `check`."""
    path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(path),
        _FOLDER: str(folder),
        _MODULES: " ".join(backend_modules),
        _IMITATES: imitates,
        _IS_STARTED: "",
    }


def enter() -> None:
    """Sets this process up for `check` or `exec`, if its environment asks for that. `sitecustomize` calls it."""
    if address := os.environ.get(audit.ADDRESS):
        audit.install(address)
    if folder := os.environ.get(_FOLDER):
        _Process(Path(folder))
    elif os.environ.get(exec_entry.PLAN):
        exec_entry.enter()


class _Process:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path_at_start = folder, list(sys.path)
        self._first_id = None if os.environ.get(_IS_STARTED) else os.getpid()
        os.environ[_IS_STARTED] = "1"
        self._finished_id = 0
        self._has_tried = False
        self._attached: Any = None
        self._modules = ["torch", *os.environ.get(_MODULES, "").split()]
        atexit.register(self._finish)  # the first to be registered runs last
        os._exit = self._finish_and_exit
        if os.environ.get(_IMITATES) == "directml":
            offer_torch_directml(self._device)
        for name in self._modules:
            after_import(name, self._attach)
        if os.environ.get(_IMITATES) == "rocm" and self._first_id:  # a package for CUDA may be imported before torch
            importlib.import_module("torch")

    def _attach(self, imported: ModuleType) -> None:
        """A backend's module imports torch, or torch imports it, so this waits for whichever ends last."""
        others = (sys.modules[name] for name in self._modules if sys.modules.get(name, imported) is not imported)
        if any(getattr(module.__spec__, "_initializing", False) for module in others) or "torch" not in sys.modules:
            return
        if self._has_tried or not self._folder.is_dir():  # the program may have ended, and left this running
            return
        self._has_tried = True
        is_first = self._first_id == os.getpid()
        # The program's own statistics.py must not stand in for a module that we import.
        programs_path, sys.path = sys.path, [*self._path_at_start, *sys.path]
        try:
            from pytest_amdgpu.program.child import Attached
            from pytest_amdgpu.program.messages import RECORDED
            from pytest_amdgpu.program.recording_child import RecordedProcess

            kind = RecordedProcess if (self._folder / RECORDED).is_dir() else Attached
            self._attached = kind(self._folder, is_first, self._stop)
            if is_first:  # others, such as a DataLoader's workers, open the device only if they come to need it
                self._attached.backend  # noqa: B018
        except ModuleNotFoundError as error:
            with contextlib.suppress(OSError):
                (self._folder / NOT_ATTACHED).write_bytes(os.fsencode(f"{sys.executable} has no {error.name}"))
        finally:
            sys.path = programs_path

    def _device(self) -> object:
        importlib.import_module("torch")
        return self._attached.backend.device

    def _finish(self) -> None:
        if self._finished_id != os.getpid():
            self._finished_id = os.getpid()
            if self._first_id == os.getpid():
                with contextlib.suppress(OSError):
                    (self._folder / ENDED).touch()
            if self._attached:
                self._attached.finish()

    def _finish_and_exit(self, status: int) -> NoReturn:
        try:
            self._finish()
        finally:
            _exit_at_once(status)

    def _stop(self) -> NoReturn:
        """A process that others wait for has to stay until they are all ended, or they would carry on."""
        with contextlib.suppress(OSError):
            (self._folder / STOP).touch()
            if self._first_id != os.getpid():
                time.sleep(_ENDING_SECONDS)
        _exit_at_once(0)
