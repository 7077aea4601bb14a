"""Puts together a program that needs only torch and the backend, from the very functions that made a check."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from pytest_amdgpu.report.folder import SCRIPT_MARK

WITHOUT_SHORTCUTS = (
    "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
)
ALL_WELL = 'print("OK: the fault did not show.")'


def standalone(about: str, imports: Iterable[str], parts: Iterable[Any]) -> str:
    """Each part is source text, or a function that uses only the imports and the other parts."""
    head = [
        f"{SCRIPT_MARK}, on torch {torch.__version__}. It fails while the fault is there.",
        f"# {about}",
        "from __future__ import annotations",
        "",
        *dict.fromkeys(["import torch", *imports]),
    ]
    sources = (part if isinstance(part, str) else inspect.getsource(part) for part in parts)
    return "\n\n\n".join(["\n".join(head), *(source.strip() for source in sources)]) + "\n"
