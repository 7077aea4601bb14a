"""Python runs this before the program's first line. It may be any Python, so the syntax here is old."""

import contextlib
import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    # The environment may have a sitecustomize of its own, which this one hides.
    ours = sys.modules.pop("sitecustomize")
    with contextlib.suppress(ImportError):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", ours)
    if sys.version_info < (3, 10):  # noqa: UP036
        return
    if "pytest_amdgpu" not in sys.modules:  # by its file, since this Python may not have it installed
        package = os.path.join(os.path.dirname(os.path.dirname(here)), "__init__.py")
        spec = importlib.util.spec_from_file_location("pytest_amdgpu", package)
        assert spec
        assert spec.loader
        sys.modules["pytest_amdgpu"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    importlib.import_module("pytest_amdgpu.program.entry").enter()


if __name__ == "sitecustomize":
    _start()
