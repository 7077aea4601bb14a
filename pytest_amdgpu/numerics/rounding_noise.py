"""Makes the CPU round as another correct device might."""

import re
from typing import Any

import torch

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.numerics.limits import ROUNDING_DEVIATIONS
from pytest_amdgpu.numerics.tracing import PlainDispatchMode

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_DISTINCT_ERRORS = 1021
# These only move or select values, so they are exact on every device.
_EXACT = re.compile(
    r"copy|clone|unsafe|empty|_like$|^new_|^lift|fill|^(cat|stack|repeat|flip|roll|tri[lu]|where|gather|embedding)$"
    r"|^index(_select|_put)?$|^(masked_)?select|^slice|scatter$|_pad(\dd|_nd)$|nearest\w*\dd$|shuffle$|max_pool"
    r"|^(a?max|a?min|aminmax|maximum|minimum|sort|topk|kthvalue|median|neg|abs)$|^(relu|threshold|clamp|hardtanh)"
)


class RoundingNoise(PlainDispatchMode):
    """Moves each computed value by a rounding error. Equal values move alike, and whole numbers stay."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self._errors = torch.randn(_DISTINCT_ERRORS, generator=generator, dtype=torch.float32, device="cpu")

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if not is_view and not _EXACT.search(func._opname.removesuffix("_")):
            with torch_private.without_autocast():
                for tensor in tensors_in(result):
                    if tensor.is_cpu and tensor.layout == torch.strided and not tensor._is_zerotensor():
                        self._move(torch.view_as_real(tensor.data.resolve_conj()) if tensor.is_complex() else tensor)
        return result

    def _move(self, tensor: torch.Tensor) -> None:
        if tensor.dtype not in ROUNDING_DEVIATIONS or tensor.is_nested:
            return
        values, limits = tensor.data, torch.finfo(tensor.dtype)
        errors = self._errors[(values.view(_BITS[values.element_size()]) % _DISTINCT_ERRORS).long()]
        moved = values + values * (errors * ROUNDING_DEVIATIONS[values.dtype] * limits.eps)
        sizes = values.abs()
        counts = (values == values.round()) & (sizes < 0.125 / limits.eps)  # larger values are whole by chance
        masks = sizes > limits.max / 2
        values.copy_(torch.where(counts | masks, values, moved))
