"""Runs code of ours right after the program imports a module, so that we never import it before the program does."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_hooks: dict[str, list[Callable[[ModuleType], None]]] = {}


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Calls `hook` with the named module once it has been imported, or at once if it already is."""
    if name in sys.modules:
        return hook(sys.modules[name])
    if not _hooks:
        sys.meta_path.insert(0, _Finder())
    return _hooks.setdefault(name, []).append(hook)


def after_imports(names: Sequence[str], hook: Callable[[], None]) -> None:
    """Runs the hook once the first is imported. They import one another, so it waits for whichever ends last."""
    pending = [hook]

    def run_if_last(imported: ModuleType) -> None:
        others = (sys.modules[name] for name in names if sys.modules.get(name, imported) is not imported)
        if pending and names[0] in sys.modules and not any(getattr(x.__spec__, "_initializing", 0) for x in others):
            pending.pop()()

    for name in names:
        after_import(name, run_if_last)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not _hooks.get(name):
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module is run."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        hooks, _hooks[self._spec.name] = _hooks[self._spec.name], []
        for hook in hooks:
            hook(sys.modules[self._spec.name])
