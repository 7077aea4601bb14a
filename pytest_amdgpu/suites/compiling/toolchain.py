"""What a machine lacks for compiling, with the fix."""

import re
from functools import cache
from importlib.util import find_spec

import torch

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.compiled import MISSING_TOOLS, NO_TRITON
from pytest_amdgpu.suites.compiling.ways import compiled

_TURNED_OFF = "torch.compile is turned off. Unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE."


@cache
def why_no_compiler(backend: Backend) -> str:
    """Found out once in a process. Any other failure of this small compilation is left for the cells to show."""
    if not (compiler := backend.compiler()):
        return "torch.compile generates no code for this backend. Run models in eager mode."

    def block(x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"compiled" if torch.compiler.is_compiling() else "eager": x + x}

    try:
        ran = compiled(block, backend.device, compiler, dynamic=False)({"x": torch.ones(4)}, {})
    except Exception as error:
        fixes = {**MISSING_TOOLS, "found no compiled frames": _TURNED_OFF}  # older torches run it in silence
        return next((fix for pattern, fix in fixes.items() if re.search(pattern, backend.error_text(error))), "")
    return _TURNED_OFF if "eager" in ran else ""


def why_no_triton(backend: Backend) -> str:
    """Says why Triton kernels can't run here, or returns "" if they can."""
    if not backend.runs_triton:
        return "Triton generates no code for this backend."
    return "" if find_spec("triton") else NO_TRITON


def why_no_graphs(backend: Backend) -> str:
    """Says why this backend can't capture graphs, or returns "" if it can."""
    return "" if backend.graph_module else "This backend can't capture graphs."
