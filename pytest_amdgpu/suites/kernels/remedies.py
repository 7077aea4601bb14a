"""Settings that may make a slow call fast."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor
from torch.backends import cuda, cudnn

from pytest_amdgpu.numerics.limits import HELPFUL_SPEEDUP
from pytest_amdgpu.suites.kernels import shapes
from pytest_amdgpu.suites.kernels.trial import Trial

Setting = Callable[[], AbstractContextManager[None]]


def first_that_helps(trial: Trial, slow_seconds: float) -> tuple[str, float] | None:
    """With a call's time under it. The results must still be right."""
    for words, setting in _settings(trial):
        with suppress(Exception), setting():  # a setting that the device refuses is no remedy
            trial.timed_call()
            results = [result.cpu().to(trial.dtype) for result in trial.timed_call()]
            if trial.seconds[-1] * HELPFUL_SPEEDUP < slow_seconds and not trial.flaws([results]):
                return words, trial.seconds[-1]
    return None


def _settings(trial: Trial) -> Iterator[tuple[str, Setting]]:
    shape = trial.work.shape
    if isinstance(shape, shapes.Convolution):
        yield "Set torch.backends.cudnn.enabled = False", _without_cudnn
    if isinstance(shape, shapes.Convolution | shapes.GroupNorm | shapes.Upsampling) and len(shape.space) > 1:
        layout = torch.channels_last if len(shape.space) == 2 else torch.channels_last_3d
        layout = torch.contiguous_format if shape.operands()[0].order else layout

        def rearranged(x: Tensor) -> Tensor:
            return x.contiguous(memory_format=layout) if x.dim() > 1 else x

        yield f"Convert the model and its input to memory_format={layout}", partial(_on_operands, trial, rearranged)
    if isinstance(shape, shapes.Linear | shapes.Batched) and trial.context.backend.device.type == "cuda":
        other = "cublas" if "cublaslt" in str(cuda.preferred_blas_library()).lower() else "cublaslt"
        yield f'Call torch.backends.cuda.preferred_blas_library("{other}")', partial(_with_blas, other)
    if trial.dtype != torch.float32:
        yield "Compute it in float32", partial(_on_operands, trial, lambda x: x.float() if x.is_floating_point() else x)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    # Assignment is refused once torch's test helpers have been imported, and `cudnn.flags` resets the other flags.
    set_enabled, before = vars(type(cudnn))["enabled"].setter, cudnn.enabled
    set_enabled(False)
    try:
        yield
    finally:
        set_enabled(before)


@contextmanager
def _with_blas(name: str) -> Iterator[None]:
    before = cuda.preferred_blas_library()
    cuda.preferred_blas_library(name)
    try:
        yield
    finally:
        cuda.preferred_blas_library(before)


@contextmanager
def _on_operands(trial: Trial, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    before = operands, upstream = trial.on_device, trial.upstream_on_device
    trial.on_device, trial.upstream_on_device = (
        list(map(change, operands)),
        None if upstream is None else change(upstream),
    )
    try:
        yield
    finally:
        trial.on_device, trial.upstream_on_device = before
