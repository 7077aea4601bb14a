"""What needs CUDA itself: it is refused where it is called, and recognised where it fails."""

import contextlib
import logging
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from pytest_amdgpu.as_cuda.mapping import Function, Mapping, NoEquivalent
from pytest_amdgpu.base.advice import explanations, table

_ON_ROCM = "ROCm has it; elsewhere,"


def install(mapping: Mapping) -> None:
    def refusal(what: str, way_round: str) -> Function:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise NoEquivalent(what, way_round)

        return refuse

    # Whatever else reaches CUDA comes through here.
    mapping.set(torch.cuda, "_lazy_init", refusal("This call into CUDA", f"{_ON_ROCM} leave it out, or use the CPU."))
    no_graph = refusal("A CUDA graph", f"{_ON_ROCM} run the step directly.")
    mapping.set(torch.cuda.CUDAGraph, "__new__", no_graph)
    for name in ("make_graphed_callables", "graph_pool_handle"):
        mapping.answer(torch.cuda, name, no_graph)
    _extensions(mapping)
    _compiler(mapping)


def _extensions(mapping: Mapping) -> None:
    logger = logging.getLogger("torch.utils.cpp_extension")
    with contextlib.suppress(ImportError), contextlib.ExitStack() as quiet:  # it needs setuptools
        quiet.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)  # of a missing CUDA runtime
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
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NoEquivalent("torch.compile", "Leave it out, and run the model in eager mode.")

    def make(original: Function) -> Function:
        def compile_for_card(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("backend") in (None, "inductor"):
                compiler = mapping.card.backend.compiler()
                if compiler != "inductor":
                    # Libraries compile functions that are never called, so the refusal waits for the first call.
                    kwargs |= {"backend": compiler or refuse, "mode": None, "options": None}
            return original(*args, **kwargs)

        return compile_for_card

    mapping.wrap(torch, "compile", make)


def need_for_cuda(error: BaseException) -> tuple[str, str] | None:
    """If that is why it was raised: what was needed, and the way round."""
    for link in _chain(error):
        if isinstance(link, NoEquivalent):
            return str(link), link.way_round
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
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
