"""Models that go through `torch.compile`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from pytest_amdgpu.checks.duplication import UnfitModel
from pytest_amdgpu.checks.modules import ROOT

NO_TRITON = (
    "Triton is missing, or too old. Install the build that belongs to this torch, from the index that torch came from."
)
MISSING_TOOLS = {
    r"No working C\+\+ compiler|Compiler: \S+ is not found|Failed to find C compiler": (
        "torch.compile finds no C or C++ compiler. Install g++ (on Windows, MSVC's Build Tools), or set CC and CXX."
    ),
    r"Python\.h: No such file": "torch.compile needs Python's headers. Install python3-dev, or its equivalent.",
    r"Cannot find a working triton": NO_TRITON,
    r"too old to be supported by the triton": "Triton does not support this GPU. Run models in eager mode.",
}
"""How torch says that it can't compile on this machine, and what to do."""


@contextmanager
def eagerly() -> Iterator[None]:
    """Turns the compiler off: the reference needs none, and a compiled kernel hides its ops and modules."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):  # from torch 2.6
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        yield


@contextmanager
def naming_compiler_failures(device: torch.device) -> Iterator[None]:
    """Turns a failure of torch's compiler within the block into an error that gives a workaround."""
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        exceptions = sys.modules.get("torch._dynamo.exc")
        if not exceptions or not isinstance(error, exceptions.BackendCompilerFailed):
            raise
        raise UnfitModel(
            f"torch.compile can't compile the model for {device} ({error.inner_exception!r:.200}). "
            'Give the model as it was before `torch.compile`, or compile it with `backend="aot_eager"`.'
        ) from None


def compiled_in_place(model: nn.Module) -> tuple[str, ...]:
    """The modules on which `compile()` was called. A copy does not keep that."""
    return tuple(name or ROOT for name, module in model.named_modules() if vars(module).get("_compiled_call_impl"))


def is_compiled(model: nn.Module) -> bool:
    """Whether `torch.compile` has replaced the `forward` of any of a model's modules."""
    forwards = (vars(module).get("forward") for module in model.modules())
    return any(hasattr(forward, "_torchdynamo_orig_callable") for forward in forwards)
