"""Gives the simulated device a ROCm card's op gates, its choice of attention kernel and its memory."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from pytest_amdgpu.backends.rocm_targets import RocmTarget
from pytest_amdgpu.backends.sim import device, kernels
from pytest_amdgpu.backends.sim.gpu import attention, take
from pytest_amdgpu.backends.sim.memory import Allocation
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.errors import ToolLimit
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.prediction.ledger import Finding, note
from pytest_amdgpu.prediction.profile import Profile, Rule
from pytest_amdgpu.prediction.rocm.ledger import open_ledger
from pytest_amdgpu.prediction.router import Router

__tracebackhide__ = True

FLAG = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
_SDPA = "scaled_dot_product_attention"
_SET_FLAG = f"Set {FLAG}=1 before the first call."
_FLOAT8_PRODUCTS = ("_scaled_mm", "_scaled_mm_v2")
_installed: list[torch.device] = []


def install(target: RocmTarget, profile: Profile) -> torch.device:
    """Sets the simulated device up as the target, once in a process, and returns it."""
    if not _installed:
        _installed.append(simulated := device.install())
        router = Router(profile, simulated.type)
        take("rocm", simulated, attention.paths("miopen", _AttentionChoice(target, router)))
        kernels.hooks.append(partial(_follow_rules, router))
        Allocation.observers.append(_count_memory)
    return _installed[0]


def _follow_rules(router: Router, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], run: kernels.Run) -> Any:
    if router.has_rules(name := op.name()):
        router.before(op, name, args, kwargs)
    try:
        return run(args, kwargs)
    except (RuntimeError, ValueError) as error:
        # The CPU's refusal says nothing about the card.
        lacks_kernel = isinstance(error, NotImplementedError) and not torch_private.has_kernel(name, "CPU")
        if lacks_kernel or op._opname in _FLOAT8_PRODUCTS:
            raise ToolLimit(f"The CPU can't compute this call of {name}.") from error
        raise


def _count_memory(live_bytes: int) -> None:
    open_ledger().count_memory(live_bytes)


class _AttentionChoice:
    """Chooses the kernel of `scaled_dot_product_attention` as torch would on the target."""

    def __init__(self, target: RocmTarget, router: Router) -> None:
        self._target, self._router = target, router
        self._has_flag: bool | None = None

    def __call__(self, call: attention.Attention, grouped: bool) -> SDPBackend:
        fused = attention.fused_kernel("miopen", call, grouped)
        flags = torch.backends.cuda
        if not (obstacle := self._obstacle(call, fused)):
            assert fused
            if self._support() == "unknown":
                cause = f"needs {FLAG} for a fused kernel on {self._target.arch} in some builds"
                if flags.math_sdp_enabled():
                    self._note_math(call, f"{cause}, and without it uses the math kernel", _SET_FLAG)
                else:
                    note(Finding("unknown", _SDPA, _SDPA, f"{cause}, and the math kernel is turned off", _SET_FLAG))
            return fused
        why, fix = obstacle
        if not flags.math_sdp_enabled():
            rule = Rule(_SDPA, (), "raises", f"No available kernel. Aborting execution. ({why})")
            self._router.block(rule, f"Allow SDPBackend.MATH too. {fix}".strip())
        elif flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled():
            self._note_math(call, f"would use the slow math kernel, since {why}", fix)
        return SDPBackend.MATH

    def _support(self) -> str:
        if self._has_flag is None:  # torch reads it once
            self._has_flag = os.environ.get(FLAG) == "1"
        support = self._target.attention
        return "yes" if self._has_flag and support != "no" else support

    def _obstacle(self, call: attention.Attention, fused: SDPBackend | None) -> tuple[str, str] | None:
        """Why no fused kernel takes the call, and the fix."""
        target, flags = self._target, torch.backends.cuda
        if not (flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled()):
            return "ROCm has no cuDNN attention", "Allow flash or efficient attention."
        if self._support() == "no":
            return f"{target.arch} has no fused attention", "To save memory, attend to slices of the queries in turn."
        if self._support() == "flag":
            return f"fused attention is experimental on {target.arch}", _SET_FLAG
        if fused is None:
            return (
                "no fused kernel that is allowed takes this call",
                "Flash attention needs half precision and no mask. Efficient attention needs four dimensions, "
                "as many key heads as query heads, and a head size that is a multiple of 8.",
            )
        if call.query.shape[-1] > target.build.largest_head:
            return f"fused kernels take a head size of at most {target.build.largest_head}", "Use smaller heads."
        return None

    def _note_math(self, call: attention.Attention, cause: str, fix: str) -> None:
        if not call.query.is_nested:
            # The math kernel keeps half-precision scores in float32.
            scores = math.prod(call.query.shape[:-1]) * call.key.shape[-2] * max(4, call.query.element_size())
            open_ledger().note_math_attention(Finding("warning", _SDPA, _SDPA, cause, fix), scores)
