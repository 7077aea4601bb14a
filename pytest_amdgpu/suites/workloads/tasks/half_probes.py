"""Small computations that half precision gets wrong unless kernels keep their intermediates in float32."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pytest_amdgpu.base.sample_data import uniform
from pytest_amdgpu.results.causes import Cause


@dataclass(frozen=True)
class Probe:
    function: Callable[..., Tensor]
    inputs: tuple[tuple[tuple[int, ...], float, float], ...]
    """Each one's shape and range."""
    cause: Cause

    def data(self, dtype: torch.dtype) -> list[Tensor]:
        return [uniform(shape, low, high, dtype, seed) for seed, (shape, low, high) in enumerate(self.inputs)]


def _padded_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    mask = torch.zeros(2, 1, 1, 24, dtype=query.dtype)
    mask[1, ..., 5:] = -65000.0
    return functional.scaled_dot_product_attention(query, key, value, mask.to(query.device))


def _causal_softmax(scores: Tensor) -> Tensor:
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(hidden.to(scores.device), -math.inf).softmax(-1)


def _inpaint(image: Tensor, painted: Tensor, noise: Tensor) -> Tensor:
    mask = (noise > 0).to(image.dtype)
    return image * (1 - mask) + painted * mask


def _decode_image(latents: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Like a VAE's decoder, whose activations run into the hundreds. A fault gives a flat or a black picture."""
    features = functional.silu(functional.group_norm(functional.conv2d(latents, first, padding=1), 4))
    return functional.conv2d(functional.interpolate(features, scale_factor=2.0), second, padding=1)


def _batch_norm(x: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, training=True)


_ACCUMULATES = Cause.HALF_ACCUMULATOR
_OVERFLOWS = Cause.INTERMEDIATE_OVERFLOW
_MASKS = Cause.WRONG_WITH_MASK
_LONG = 8192
PROBES = {
    "accumulate.sum": Probe(lambda x: x.sum(1), (((3, _LONG), 0.5, 1.5),), _ACCUMULATES),
    "accumulate.mean": Probe(lambda x: x.mean(0), (((_LONG, 3), 0.5, 1.5),), _ACCUMULATES),
    "accumulate.matmul": Probe(torch.mm, (((4, _LONG), 0.5, 1.5), ((_LONG, 5), 0.25, 1)), _ACCUMULATES),
    "accumulate.bmm": Probe(torch.bmm, (((2, 4, _LONG), 0.5, 1.5), ((2, _LONG, 5), 0.25, 1)), _ACCUMULATES),
    "accumulate.linear": Probe(
        functional.linear, (((4, _LONG), 0.5, 1.5), ((5, _LONG), 0.25, 1), ((5,), 0, 1)), _ACCUMULATES
    ),
    "accumulate.conv2d": Probe(functional.conv2d, (((1, 512, 5, 5), 0.5, 1.5), ((4, 512, 3, 3), 0.5, 1)), _ACCUMULATES),
    "accumulate.avg_pool": Probe(
        lambda x: functional.adaptive_avg_pool2d(x, 1), (((1, 3, 96, 96), 0.5, 1.5),), _ACCUMULATES
    ),
    "accumulate.softmax": Probe(lambda x: x.softmax(1), (((2, _LONG), 0, 0.5),), _ACCUMULATES),
    "overflow.mean": Probe(lambda x: x.mean(1), (((3, 512), 400, 600),), _OVERFLOWS),
    "overflow.vector_norm": Probe(lambda x: torch.linalg.vector_norm(x, dim=1), (((3, 64), -900, 900),), _OVERFLOWS),
    "overflow.std": Probe(lambda x: x.std(1), (((3, 64), -900, 900),), _OVERFLOWS),
    "overflow.to_infinity": Probe(torch.mul, (((9,), 300, 400), ((9,), 300, 400)), Cause.OVERFLOW_STAYS_FINITE),
    "large_logits.softmax": Probe(lambda x: x.softmax(1), (((8, 33), 90, 110),), _OVERFLOWS),
    "large_logits.log_softmax": Probe(lambda x: x.log_softmax(1), (((8, 33), -3000, 3000),), _OVERFLOWS),
    "masked.attention": Probe(_padded_attention, (((2, 2, 24, 16), -1, 1),) * 3, _MASKS),
    "masked.causal_softmax": Probe(_causal_softmax, (((2, 9, 9), -4, 4),), _MASKS),
    "masked.inpainting": Probe(_inpaint, (((1, 3, 9, 9), -1, 1),) * 3, _MASKS),
    "norm.layer_norm": Probe(lambda x: functional.layer_norm(x, (768,)), (((4, 768), -900, 900),), _OVERFLOWS),
    "norm.group_norm": Probe(lambda x: functional.group_norm(x, 2), (((2, 4, 24, 24), -900, 900),), _OVERFLOWS),
    "norm.batch_norm": Probe(_batch_norm, (((4, 3, 24, 24), -900, 900),), _OVERFLOWS),
    "image.decode": Probe(
        _decode_image,
        (((1, 4, 12, 12), -60, 60), ((16, 4, 3, 3), -4, 4), ((3, 16, 3, 3), -0.25, 0.25)),
        Cause.WRONG_IMAGE,
    ),
}
