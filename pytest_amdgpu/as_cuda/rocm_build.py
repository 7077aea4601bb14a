"""What a program finds around a predicted ROCm card: that build's torch, and none of NVIDIA's tools."""

import builtins
import errno
import importlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.torch_version import TorchVersion

from pytest_amdgpu.as_cuda.insiders import package_of
from pytest_amdgpu.as_cuda.mapping import Function, Mapping
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.backends.rocm_targets import RocmTarget
from pytest_amdgpu.base.torch_private import DISTRIBUTED_CORE
from pytest_amdgpu.checks.callers import is_installed

__tracebackhide__ = True

_MIOPEN_VERSION = 3005001
_NVIDIA_TOOLS = ("nvidia-smi", "nvcc")
_NVIDIA_COMMAND = re.compile(rf"(^|[;&|(]\s*)({'|'.join(_NVIDIA_TOOLS)})\b")
_NEED_C10D = re.compile(
    r"torch\._C\._distributed_c10d|torch\.distributed\.(distributed_c10d|fsdp|_?tensor|checkpoint|algorithms"
    r"|pipelining|_composable|_shard|_functional_collectives)\b"
)


def install(mapping: Mapping, target: RocmTarget, backend: Backend) -> None:
    """Makes torch look like the target's ROCm build, and hides NVIDIA's tools."""

    def on_version_read(name: str, reader: FrameType) -> None:
        if name == "cuda" and not is_installed(reader.f_code.co_filename):  # libraries read it as they are imported
            backend.note_identity_read("version")

    build = target.build
    _show(mapping, torch.version, {"cuda": None, "hip": build.hip, "rocm": build.rocm}, on_version_read)
    # The release stays the installed one, since libraries choose among torch's functions by it.
    version = TorchVersion(f"{torch.__version__.partition('+')[0]}+rocm{build.rocm}")
    mapping.set(torch, "__version__", version)
    mapping.set(torch.version, "__version__", str(version))
    mapping.answer(torch.backends.cudnn, "is_available", lambda: True)
    mapping.answer(torch.backends.cudnn, "version", lambda: _MIOPEN_VERSION)
    mapping.answer(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    has_triton = target.system == "Linux" and find_spec("triton") is not None
    mapping.answer(importlib.import_module("torch.utils._triton"), "has_triton", lambda: has_triton)
    _without_nvidia_tools(mapping)
    if not build.has_distributed and torch.distributed.is_available():
        _without_distributed(mapping)


def _is_shown(mapping: Mapping, frame: FrameType) -> bool:
    """The standard library acts for others, as in an import or in our own patches."""
    return not mapping.is_insider(frame) and package_of(frame) not in sys.stdlib_module_names


def _show(mapping: Mapping, module: ModuleType, values: dict[str, Any], on_read: Function = lambda *_: None) -> None:
    """Gives a module's attributes other values, for the user's code only. `AttributeError` stands for a missing one."""

    class Shown(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if name not in values or not _is_shown(mapping, sys._getframe(1)):
                return super().__getattribute__(name)
            if values[name] is AttributeError:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}", name=name, obj=module)
            on_read(name, sys._getframe(1))
            return values[name]

        def __dir__(self) -> list[str]:
            is_shown = _is_shown(mapping, sys._getframe(1))
            return [name for name in super().__dir__() if not is_shown or values.get(name) is not AttributeError]

        def __setattr__(self, name: str, value: Any) -> None:
            if _is_shown(mapping, sys._getframe(1)):  # programs fill in what is missing
                values[name] = value
            else:
                super().__setattr__(name, value)

    mapping.callback(ModuleType.__setattr__, module, "__class__", type(module))
    module.__class__ = Shown


def _without_distributed(mapping: Mapping) -> None:
    names = {name for name, value in vars(torch.distributed).items() if not isinstance(value, ModuleType)}
    kept = {"ProcessGroup", *(name for name in names if name.startswith("__"))}  # torch has a stub of the first
    missing = dict.fromkeys(names - kept | {"distributed_c10d"}, AttributeError)
    _show(mapping, torch.distributed, {**missing, "is_available": lambda: False})
    original: Callable[..., Any] = builtins.__import__

    def import_without_c10d(name: str, *args: Any, **kwargs: Any) -> Any:
        if name.startswith("torch.") and _NEED_C10D.match(name) and _is_shown(mapping, sys._getframe(1)):
            lacking, parent = DISTRIBUTED_CORE, DISTRIBUTED_CORE.rpartition(".")[0]
            raise ModuleNotFoundError(f"No module named {lacking!r}; {parent!r} is not a package", name=lacking)
        return original(name, *args, **kwargs)

    mapping.set(builtins, "__import__", import_without_c10d)


def _without_nvidia_tools(mapping: Mapping) -> None:
    """Only a machine that has them needs this."""
    if not any(map(shutil.which, _NVIDIA_TOOLS)):
        return

    def is_tool(program: Any) -> bool:
        return os.path.basename(os.fsdecode(program)).removesuffix(".exe") in _NVIDIA_TOOLS

    def which(original: Function) -> Function:
        return lambda cmd, *args, **kwargs: None if is_tool(cmd) else original(cmd, *args, **kwargs)

    def popen(original: Function) -> Function:
        def start(process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
            words = [args] if isinstance(args, str | bytes | os.PathLike) else list(args)
            if kwargs.get("shell") and isinstance(args, str):
                args = _NVIDIA_COMMAND.sub(r"\1missing-\2", args)
            elif words and is_tool(words[0]):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fsdecode(words[0]))
            original(process, args, *more, **kwargs)

        return start

    mapping.wrap(shutil, "which", which)
    mapping.wrap(subprocess.Popen, "__init__", popen)
