"""How far from the float64 reference a correct result may be. Every tolerance of the ops suite is here.

For each element:

    allowed = relative * |reference|      a few roundings of the result itself
            + floor * scale               cancellation inside a kernel, as in 1 + erf(x)
            + MARGIN * sensitivity        conditioning: how far the reference moves when rounding errors are added
            + MARGIN * the CPU's error    what the same dtype costs torch's own kernel
            + summation                   another order of adding up n terms in float32
            + hidden steps                what attention's backward and a recurrent layer lose inside one kernel
            + the smallest normal number  GPUs may flush denormals; less for a gradient that shows that this one didn't

docs/explanation/tolerances.md explains each term.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from pytest_amdgpu.numerics.compare import Policy, norm
from pytest_amdgpu.numerics.policies import denormal_step
from pytest_amdgpu.numerics.rounding import FLOAT64_JITTER

MARGIN = 4
EXACT_ULPS = 4
"""For ops that only move, select or compare. They get no other term."""
NORMWISE = 8
"""Factorisations, solvers and FFTs are stable in norm, not element by element, and GPUs use iterative ones."""
INPUT_DRAWS = 8
"""Runs with jittered inputs. They alternate with as many that jitter the result of every aten op instead."""
MOST_DRAWS = 24
"""Among thousands of elements, a few are barely moved by all of the first runs, by chance. Those get more."""
RECURRENT_SHARE = 5e-5
"""Of the largest value. cuDNN's float32 layers are up to 1.5e-5 off on a healthy card, in forward and backward."""
_LARGEST_UPSTREAM = 2.1
_EPS32 = torch.finfo(torch.float32).eps
_VANISHING = 1e-9


@dataclass(frozen=True)
class Precision:
    relative: float
    floor: float
    jitter: float
    cancelled: float
    """Allowed where a whole gradient is zero only because terms of order one cancel."""


def _in_ulps(dtype: torch.dtype, relative: float, floor: float, jitter: float, cancelled: float) -> Precision:
    eps = torch.finfo(dtype).eps
    return Precision(relative * eps, floor * eps, jitter * eps, cancelled * eps)


PRECISIONS = {
    # float64 has no better reference than itself, and the CPU's special functions are good to about 1e-10.
    # The bound still tells it from float32 arithmetic.
    torch.float64: Precision(relative=1e-9, floor=1e-11, jitter=FLOAT64_JITTER, cancelled=1e-9),
    # OpenCL, the strictest GPU standard, allows 16 ulp in pow, erf and tgamma, and composites chain several.
    torch.float32: _in_ulps(torch.float32, relative=64, floor=16, jitter=2, cancelled=16384),
    torch.float16: _in_ulps(torch.float16, relative=3, floor=2, jitter=1, cancelled=32),
    torch.bfloat16: _in_ulps(torch.bfloat16, relative=3, floor=2, jitter=1, cancelled=32),
}


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype | None:
    """The floating-point dtype with the fewest digits, if there is one."""
    real = {dtype.to_real() for dtype in dtypes} & PRECISIONS.keys()
    return max(real, key=lambda dtype: torch.finfo(dtype).eps, default=None)


def exact_policy(dtype: torch.dtype) -> Policy:
    """Returns the tolerances for an op that does no arithmetic that rounds."""
    limits = torch.finfo(dtype)
    return Policy(element=EXACT_ULPS * limits.eps, element_slack=limits.tiny)


def near_cpu_policy(dtype: torch.dtype, denormals: float) -> Policy:
    """Returns tolerances so near the CPU's own result that no reference is needed."""
    return Policy(element=PRECISIONS[dtype].relative, element_slack=denormals)


def denormal_allowance(actual: torch.Tensor, dtype: torch.dtype, gradient: bool) -> float:
    """A gradient that holds denormals was not flushed. If all of it is small, the usual allowance would drown it."""
    tiny = torch.finfo(dtype).tiny
    if not gradient or not ((actual != 0) & (actual.abs() < tiny)).any():
        return tiny
    typical = norm(actual) / math.sqrt(actual.numel())
    return min(tiny, PRECISIONS[dtype].relative * typical + MARGIN * denormal_step(dtype))


def truncation_allowance(expected: torch.Tensor) -> torch.Tensor:
    """Returns how far an integer result may be off if it is truncated from a float32 one."""
    return 1 + PRECISIONS[torch.float32].relative * expected.abs()


def base_allowance(
    reference: torch.Tensor,
    cpu_error: torch.Tensor,
    dtype: torch.dtype,
    *,
    scale: torch.Tensor | float | None,
    summation: float,
    normwise: bool,
    gradient: bool,
    denormals: float,
) -> torch.Tensor:
    """All but the sensitivity. `scale` is that of an elementwise op's inputs; other ops use their typical result."""
    precision = PRECISIONS[dtype]
    size = reference.abs().nan_to_num(0, 0, 0)
    allowed = (precision.relative + summation) * size + MARGIN * cpu_error + denormals
    if scale is not None:
        return allowed + precision.floor * scale
    largest = float(size.max())
    if gradient and largest < _VANISHING:
        allowed += precision.cancelled
    # One element's error on the CPU can be small by luck, so the typical one counts too.
    allowed += MARGIN * _typical(cpu_error)
    return allowed + precision.floor * (NORMWISE * largest if normwise else _typical(size))


def attention_cancellation(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> float:
    """A fused backward works the scores out again, and subtracts two sums that are equal where the softmax saturates.

    Both are done in float32, and what remains of them goes by the size of the inputs, not of the gradient.
    """
    sizes = sorted(float(x.abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0.0 for x in (query, key, value))
    return MARGIN * _EPS32 * _LARGEST_UPSTREAM * sizes[1] * sizes[2]


def sensitivity_allowance(moved: torch.Tensor, dtype: torch.dtype, summation: float) -> torch.Tensor:
    """Returns the extra error that is allowed where an op amplifies rounding.

    `moved` is how far the reference went when its inputs were jittered.
    """
    return moved * (MARGIN + summation / PRECISIONS[dtype].jitter)


def has_no_digits(moved: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Where rounding alone changes a result by a good part of its size, no multiple of that change bounds it."""
    size = reference.abs().nan_to_num(0, 0, 0)
    return moved > size.clamp(min=_typical(size)) / MARGIN


def jitter_size(dtype: torch.dtype, normwise: bool) -> float:
    """Returns the relative amount by which inputs are perturbed to imitate rounding in `dtype`."""
    return PRECISIONS[dtype].jitter * (NORMWISE if normwise else 1)


def distribution_slack(dtype: torch.dtype | None) -> float:
    """How far, relatively, a random op's values may be shifted by rounding."""
    return PRECISIONS[dtype].relative if dtype else 1e-9


def summation_error(dtype: torch.dtype, terms: int, atomic: bool) -> float:
    """Sums are kept in float32, except by atomic additions."""
    if dtype == torch.float64:
        return 0.0
    return max(_EPS32, torch.finfo(dtype).eps / 8 if atomic else 0) * math.sqrt(terms)


def _typical(sizes: torch.Tensor) -> float:
    flat = sizes.reshape(-1)
    sample = flat[:: len(flat) // 4096 | 1]
    sample = sample[sample > 1e-13 * flat.max()]  # below that, it is a zero with float64's rounding on it
    return float(sample.median()) if len(sample) else 0.0
