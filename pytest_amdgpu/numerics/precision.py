"""Turns off the shortcuts with which GPUs and CPUs trade precision for speed, while a verdict is taken.

torch has two sets of switches. The old setters write both, the new ones (`fp32_precision`) only their own, and the old
getters raise while the two disagree.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.backends import cuda, cudnn

Switch = tuple[str, str]
"""A backend and a kind of op."""

_ROOT, _CUDA = ("generic", "all"), ("cuda", "all")
_CUDNN = (("cuda", "conv"), ("cuda", "rnn"))
_MATMUL = (("cuda", "matmul"), ("mkldnn", "matmul"))
_PARENTS_FIRST = (_ROOT, _CUDA, ("mkldnn", "all"), *_CUDNN, *_MATMUL, ("mkldnn", "conv"), ("mkldnn", "rnn"))
_UNTOUCHED = "untouched"
"""How newer torches start cuDNN's switches: they inherit, or else use TF32. No setter brings this state back."""
_HALF_SUMS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Runs a block at full precision, and then puts torch's flags back.

    Within it, float32 ops use no TF32 or bfloat16, and there are no half-precision partial sums.
    """
    with ExitStack() as restore:
        if hasattr(cudnn, "conv"):  # not `fp32_precision`, which an older torch lets anyone assign, to no effect
            _turn_off_both_sets(restore)
        else:
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            restore.callback(_allow_cudnn_tf32, cudnn.allow_tf32)
            torch.set_float32_matmul_precision("highest")
            _allow_cudnn_tf32(False)
        for name in _HALF_SUMS:
            if getattr(cuda.matmul, name, False):
                restore.callback(setattr, cuda.matmul, name, True)
                setattr(cuda.matmul, name, False)
        if hasattr(cuda, "allow_fp16_bf16_reduction_math_sdp") and cuda.fp16_bf16_reduction_math_sdp_allowed():
            restore.callback(cuda.allow_fp16_bf16_reduction_math_sdp, True)
            cuda.allow_fp16_bf16_reduction_math_sdp(False)
        yield


def _turn_off_both_sets(restore: ExitStack) -> None:
    settings = _take_settings()
    untouched = _UNTOUCHED in settings.values()
    # With these values the old getter does not raise, whatever it holds.
    _write(dict.fromkeys(_MATMUL, "ieee"))
    restore.callback(_put_back, settings, torch.get_float32_matmul_precision(), untouched or _old_cudnn_flag())
    torch.set_float32_matmul_precision("highest")
    if untouched:
        _answer_for_old_cudnn_flag(restore)
    else:
        _allow_cudnn_tf32(False)
    _write({switch: "ieee" for switch, value in settings.items() if value != _UNTOUCHED})


def _switch(switch: Switch) -> Any:
    # Not torch's own attributes: `mkldnn.fp32_precision` reads one switch and writes another.
    return type(cudnn.conv)(*switch)  # type: ignore[attr-defined]


def _write(settings: dict[Switch, str]) -> None:
    for switch, value in settings.items():
        _switch(switch).fp32_precision = value


def _take_settings() -> dict[Switch, str]:
    """What each switch itself holds. A getter shows that only once the parents are cleared, so this clears them."""
    settings = {}
    for switch in _PARENTS_FIRST:
        settings[switch] = _switch(switch).fp32_precision
        if switch[1] == "all":
            _write({switch: "none"})
    _write({_CUDA: "ieee"})
    for switch in _CUDNN:
        if settings[switch] == "tf32" and _switch(switch).fp32_precision == "ieee":
            settings[switch] = _UNTOUCHED
    return settings


def _old_cudnn_flag() -> bool:
    _write(dict.fromkeys(_CUDNN, "tf32"))
    try:
        return cudnn.allow_tf32
    except RuntimeError:  # it disagrees
        return False


def _allow_cudnn_tf32(allowed: bool) -> None:
    # Not by assignment, which is refused once torch's test helpers have been imported.
    vars(type(cudnn))["allow_tf32"].setter(allowed)


def _answer_for_old_cudnn_flag(restore: ExitStack) -> None:
    """Clearing the old flag would end the untouched state for good. Kernels don't read it, so only Python is told."""
    set_flags = cudnn.set_flags

    def clear_and_set_flags(*args: Any, **kwargs: Any) -> Any:
        """`cudnn.flags()` reads the real flag, and overwrites the untouched state in any case."""
        _allow_cudnn_tf32(cudnn.allow_tf32)
        return set_flags(*args, **kwargs)

    def allows_tf32() -> bool:
        return any(_switch(switch).fp32_precision == "tf32" for switch in _CUDNN)

    restore.enter_context(mock.patch.object(vars(type(cudnn))["allow_tf32"], "getter", allows_tf32))
    restore.enter_context(mock.patch.object(vars(cudnn)["m"], "set_flags", clear_and_set_flags))


def _put_back(settings: dict[Switch, str], matmul_precision: str, cudnn_tf32: bool) -> None:
    now = _take_settings()
    torch.set_float32_matmul_precision(matmul_precision)
    if _UNTOUCHED not in now.values():
        _allow_cudnn_tf32(cudnn_tf32)
    # If the block's own code has ended the untouched state, this is the nearest to it.
    nearest = "tf32" if settings[_ROOT] == settings[_CUDA] == "none" else "none"
    for switch, value in settings.items():
        if now[switch] != _UNTOUCHED:
            _write({switch: nearest if value == _UNTOUCHED else value})
