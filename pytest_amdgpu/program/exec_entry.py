"""What happens in each Python process of a program under `exec`. Until torch is imported, it imports nothing."""

import os
import sys
from pathlib import Path

from pytest_amdgpu.base.import_hooks import after_imports

PLAN = "PYTEST_AMDGPU_EXEC_PLAN"
"""Holds a `Plan`, as JSON."""
_MODULES = "PYTEST_AMDGPU_EXEC_MODULES"


def variables_for(plan: str, backend_modules: list[str]) -> dict[str, str]:
    """Returns the environment variables that put each of the program's Python processes under `exec`."""
    path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(path), PLAN: plan, _MODULES: " ".join(backend_modules)}


def enter() -> None:
    """Arranges for the plan to be applied as soon as the program has imported torch or the backend."""
    plan, path_at_start = os.environ[PLAN], list(sys.path)

    def attach() -> None:
        # The program's own statistics.py must not stand in for a module that we import.
        programs_path, sys.path = sys.path, [*path_at_start, *sys.path]
        try:
            from pytest_amdgpu.program.exec_child import attach

            attach(plan)
        except ModuleNotFoundError as error:
            what = f"{sys.executable} has no {error.name}, so this process runs without workarounds"
            print(f"pytest-amdgpu: {what}. Install pytest-amdgpu there.", file=sys.stderr)
        finally:
            sys.path = programs_path

    after_imports(["torch", *os.environ.get(_MODULES, "").split()], attach)
