"""What needs CUDA itself: it is refused where it is called, and recognised where it fails."""

import contextlib
import importlib
import inspect
import io
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, NoReturn

import torch

from pytest_amdgpu.as_cuda.mapping import Function, Mapping, NoEquivalent
from pytest_amdgpu.backends.sim.accelerator import class_made_by
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.advice import explanations, table
from pytest_amdgpu.base.errors import ToolLimit

_NO_HUB_KERNELS = "DISABLE_KERNEL_MAPPING"
_ON_ROCM = "ROCm has it; elsewhere,"
_LEAVE_OUT = f"{_ON_ROCM} leave it out, or use the CPU."
_GRAPH = partial(NoEquivalent, "A CUDA graph", f"{_ON_ROCM} run the step directly.")
_TRITON = NoEquivalent(
    "A Triton kernel", "ROCm has Triton, and --amd-backend=sim-rocm compiles it for a card. Elsewhere, use torch's ops."
)
_REFUSED: dict[Callable[[], Exception], dict[str, str]] = {
    _GRAPH: {
        "cuda cuda.graphs": "CUDAGraph graph graph_pool_handle make_graphed_callables export_dot export_graph_data",
        "accelerator accelerator.graphs": "Graph",
    },
    partial(NoEquivalent, "Control of CUDA's allocator", _LEAVE_OUT): {
        "cuda cuda.memory": "MemPool MemPoolContext use_mem_pool CUDAPluggableAllocator change_current_allocator "
        "caching_allocator_alloc caching_allocator_delete",
    },
    partial(NoEquivalent, "A handle of CUDA's own libraries", _LEAVE_OUT): {
        "cuda cuda.streams cuda.green_contexts": "cudart current_blas_handle current_solver_handle ExternalStream "
        "get_stream_from_external GreenContext",
    },
    partial(NoEquivalent, "GPUDirect Storage", "Read the file on the CPU."): {"cuda.gds": "*"},
    partial(NoEquivalent, "TunableOp", _LEAVE_OUT): {"cuda.tunable": "*"},
    partial(NoEquivalent, "Calling NCCL directly", "Use torch.distributed."): {"cuda.nccl": "*"},
    partial(ToolLimit, "The mapping of `cuda` has one device, and no torch.cuda.comm.", "Use Tensor.to."): {
        "cuda.comm": "*"
    },
    partial(ToolLimit, "The mapping of `cuda` has no torch.cuda.sparse.", "Use torch.sparse_coo_tensor."): {
        "cuda.sparse": "*"
    },
}
"""For each error, the modules of torch and their names that raise it. A star stands for all of a module's."""
_SWITCHED_OFF = ("is_available", "is_enabled", "tuning_is_enabled", "record_untuned_is_enabled")
"""In a module that is refused as a whole, these answer False."""


def install(mapping: Mapping) -> None:
    """Makes the features that only CUDA has raise an error that names a workaround."""
    for error, places in _REFUSED.items():
        for modules, names in places.items():
            for module in modules.split():
                with contextlib.suppress(ImportError):  # this torch is older
                    _refuse(mapping, importlib.import_module(f"torch.{module}"), names, error)
    for name, value in list(vars(torch.cuda).items()):
        if name.endswith("Storage") and name[0] != "_":
            mapping.set(value, "__new__", _not_followed)
    mapping.set(torch.cuda, "_lazy_init", _start_cuda)
    kernels = mapping.enter_context(torch_private.scoped_library("aten", "IMPL"))  # for calls that skip `_lazy_init`
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a build for CUDA says that its kernels are overridden
        for op in ("empty.memory_format", "empty_strided"):
            kernels.impl(op, _not_followed, "CUDA")
    _extensions(mapping)
    _compiler(mapping)


def _refuse(mapping: Mapping, module: Any, names: str, error: Callable[[], Exception]) -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise error()

    own = [name for name in vars(module) if name.endswith("Tensor") and "sparse" in module.__name__]
    own += getattr(module, "__all__", ())
    own += [name for name, value in vars(module).items() if _is_public_function_of(module, name, value)]
    for name in dict.fromkeys(own) if names == "*" else names.split():
        value = getattr(module, name, None)
        if name in _SWITCHED_OFF:
            mapping.answer(module, name, lambda: False)
        elif not isinstance(value, type):
            mapping.answer(module, name, lambda: refuse())
        else:  # the legacy tensor types can't be subclassed
            mapping.set(module, name, refuse if name.endswith("Tensor") else class_made_by(value, refuse))


def _is_public_function_of(module: Any, name: str, value: Any) -> bool:
    return inspect.isfunction(value) and value.__module__ == module.__name__ and not name.startswith("_")


def _start_cuda() -> NoReturn:
    """Whatever else reaches CUDA comes through here."""
    if str(sys._getframe(1).f_globals.get("__name__")).startswith("torch.cuda"):
        raise NoEquivalent("This call into CUDA", _LEAVE_OUT)
    _not_followed()


def _not_followed(*_: Any, **__: Any) -> NoReturn:
    raise ToolLimit(
        "The mapping can't follow `cuda` into this call, as with TorchScript, torch.ops or a storage.",
        "Make the tensor on the CPU, and move it with Tensor.to.",
    )


def _extensions(mapping: Mapping) -> None:
    # On `cuda`, transformers swaps its layers for binaries from the Hub unasked. This keeps the layers that torch runs.
    if _NO_HUB_KERNELS not in os.environ:
        os.environ[_NO_HUB_KERNELS] = "1"
        mapping.callback(os.environ.pop, _NO_HUB_KERNELS, None)
    logger = logging.getLogger("torch.utils.cpp_extension")
    with contextlib.suppress(ImportError), contextlib.ExitStack() as quiet:  # it needs setuptools
        quiet.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)  # of a missing CUDA runtime
        for redirect in (contextlib.redirect_stdout, contextlib.redirect_stderr):  # an older torch prints that
            quiet.enter_context(redirect(io.StringIO()))
        from torch.utils import cpp_extension

        for name in ("load", "load_inline"):
            mapping.wrap(cpp_extension, name, _unless_for_cuda)


def _unless_for_cuda(original: Function) -> Function:
    def load(*args: Any, **kwargs: Any) -> Any:
        sources = kwargs.get("sources", args[1] if len(args) > 1 else ())
        files = sources if isinstance(sources, list | tuple) else [sources]
        is_inline = original.__name__ == "load_inline"
        has_inline_cuda = is_inline and (kwargs.get("cuda_sources") or any(args[2:3]))
        if has_inline_cuda or kwargs.get("with_cuda") or any(str(file).endswith(".cu") for file in files):
            raise NoEquivalent("A CUDA extension", table()["cuda-extension"].fix)
        return original(*args, **kwargs)

    return load


def _compiler(mapping: Mapping) -> None:
    # Libraries compile functions that are never called, so the refusal waits for the first call.
    def refuse(*_: Any, **__: Any) -> None:
        mapping.block(NoEquivalent("torch.compile", "Leave it out, and run the model in eager mode."))

    def uncompiled(model: Any) -> Any:
        """A prediction notes the blocker, and runs the model as it is to find those behind it."""
        if isinstance(model, torch.nn.Module):
            (wrapper := torch.compiler.disable(model)).register_forward_pre_hook(refuse)
            return wrapper

        @wraps(model)
        def function(*args: Any, **kwargs: Any) -> Any:
            refuse()
            return model(*args, **kwargs)

        return function

    def make(original: Function) -> Function:
        def compile_for_card(model: Any = None, **kwargs: Any) -> Any:
            if kwargs.get("backend") in (None, "inductor") and not kwargs.get("disable"):
                backend = mapping.card.backend
                if not (compiler := backend.compiler()) and backend.predicts:
                    return uncompiled if model is None else uncompiled(model)
                if compiler != "inductor":
                    kwargs |= {"backend": compiler or refuse, "mode": None, "options": None}
            return original(model, **kwargs)

        return compile_for_card

    mapping.wrap(torch, "compile", make)


def need_for_cuda(error: BaseException) -> tuple[str, str] | None:
    """Returns what was needed and the workaround, if an error was raised for lack of CUDA itself."""
    for link in _chain(error):
        if isinstance(link, NoEquivalent):
            return str(link), link.workaround
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
        if "triton" in packages and re.search(r"libcuda|active drivers", str(link)):
            return str(_TRITON), _TRITON.workaround
        text = " ".join([str(link), *(f"(raised in {package})" for package in packages)])
        if known := next((found for found in explanations(text) if table()[found.id].needs_cuda), None):
            return known.cause, known.fix
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Not an exception's mere context: code that tries a CUDA package and goes on without it has no need of it."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or getattr(error, "inner_exception", None)
