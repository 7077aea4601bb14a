"""The variables that decide which GPU a program gets from ROCm or CUDA, and how."""

import ast
import os
import re
from pathlib import Path

_OF_A_RUNTIME = re.compile(r"(HIP|HSA|ROCR|ROCM|ROCBLAS|HIPBLASLT|MIOPEN|AMD|GPU|CUDA|PYTORCH|TORCH_(ROCM|BLAS))_\w+")


def putting_first(index: int) -> dict[str, str]:
    """Makes that device `cuda:0`, in every thread and child process. `set_device` would reach only one thread."""
    if not index:
        return {}
    # HIP reads CUDA's variable only if its own is not set.
    name = "HIP_VISIBLE_DEVICES" if os.environ.get("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"
    visible = os.environ.get(name, "").split(",") if os.environ.get(name) else []
    return {name: visible[index] if visible else str(index)}


def set_by(script: Path) -> dict[str, str]:
    """Those that a script always sets to a constant. A GPU may be unusable without them, so the probe needs them."""
    try:
        statements = ast.parse(script.read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # Python itself will say what is wrong with it
        return {}
    found = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))):
                if ast.unparse(owner).endswith("environ"):
                    found[name] = value
            case ast.Expr(ast.Call(function, [ast.Constant(str(name)), ast.Constant(str(value))])):
                if ast.unparse(function).endswith("environ.setdefault") and name not in os.environ:
                    found.setdefault(name, value)
    return {name: value for name, value in found.items() if _OF_A_RUNTIME.fullmatch(name)}
