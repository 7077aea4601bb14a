"""Turns off the shortcuts with which GPUs trade precision for speed, while a verdict is taken."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """No TF32, and no half-precision partial sums in matrix products. The flags are put back afterwards."""
    matmul = torch.backends.cuda.matmul
    flags = (
        (torch.backends.cudnn, "allow_tf32"),
        (matmul, "allow_tf32"),
        (matmul, "allow_fp16_reduced_precision_reduction"),
        (matmul, "allow_bf16_reduced_precision_reduction"),
    )
    with ExitStack() as restore:
        for owner, name in flags:
            if getattr(owner, name):
                restore.callback(setattr, owner, name, True)
                setattr(owner, name, False)
        yield
