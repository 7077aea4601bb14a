"""Marks what an older release of this tool held against a correct GPU, when its matrix is read.

These were seen on a real GPU and have since been fixed. A match is not hidden: it becomes a finding against this tool.
"""

from typing import NamedTuple

from msgspec.structs import replace
from packaging.version import InvalidVersion, Version

from pytest_amdgpu.base.version import VERSION
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Cell, Matrix, Problem

_BACKENDS = ("cuda", "rocm")
"""They run PyTorch's own GPU kernels. On any other backend, the same signs may well be a bug."""
_FIXED_IN = "0.2.0"


class FalseAlarm(NamedTuple):
    """A mistake of this tool, and the signs by which it shows in a matrix. An empty tuple matches anything."""

    title: str
    ops: tuple[str, ...]
    cause: Cause
    kinds: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    phase: str = ""
    largest_error: float | None = None
    """Absolute. A larger one is not explained by this mistake."""


def _functional(*names: str) -> tuple[str, ...]:
    return tuple(f"nn.functional.{name}" for name in names)


FALSE_ALARMS = {
    "ours-reference-on-gpu": FalseAlarm(
        "empty_like and other factories: the CPU's reference was made on the GPU",
        (
            *(f"{name}_like" for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")),
            *(f"new_{name}" for name in ("empty", "empty_strided", "full", "ones", "zeros")),
        ),
        Cause.WRONG_SHAPE,
        kinds=("",),
    ),
    "ours-running-statistics": FalseAlarm(
        "instance_norm: running statistics were held to bit equality",
        _functional("instance_norm"),
        Cause.CHANGES_INPUT,
        kinds=("",),
    ),
    "ours-nan-bits": FalseAlarm(
        "hash_tensor: the bits of a NaN were compared", ("hash_tensor",), Cause.WRONG_VALUES, kinds=("NaN",)
    ),
    "ours-mask-cast": FalseAlarm(
        "native_dropout_backward: its mask was cast to another dtype",
        ("native_dropout_backward",),
        Cause.RAISED,
        kinds=("mixed dtypes",),
        dtypes=("bool",),
    ),
    "ours-empty-output": FalseAlarm(
        "conv_transpose, pad and fractional_max_pool2d: they were asked for an output of length 0",
        _functional("conv_transpose1d", "conv_transpose3d", "fractional_max_pool2d", "pad.replicate_negative"),
        Cause.RAISED,
        kinds=("length 1",),
    ),
    "ours-attention-rounding": FalseAlarm(
        "scaled_dot_product_attention: the tolerance left out a fused kernel's rounding",
        _functional("scaled_dot_product_attention"),
        Cause.WRONG_VALUES,
        dtypes=("float32",),
        phase="backward",
        largest_error=0.01,
    ),
    "ours-mean-rounding": FalseAlarm(
        "_batch_norm_with_update: the tolerance left out the rounding of the mean",
        ("_batch_norm_with_update",),
        Cause.WRONG_VALUES,
        kinds=("far from zero",),
        phase="backward",
        largest_error=0.001,
    ),
    "ours-forced-attention": FalseAlarm(
        "scaled_dot_product_attention: a fused kernel was forced to take a layout that it rules out",
        _functional("scaled_dot_product_attention.efficient", "scaled_dot_product_attention.flash"),
        Cause.UNSUPPORTED,
        kinds=("channels-last", "permuted", "stepped", "transposed"),
    ),
    "ours-other-reduction": FalseAlarm(
        "scatter_reduce.sum: other reductions were counted as its cases",
        ("scatter_reduce.sum",),
        Cause.UNSUPPORTED,
        kinds=("combinations", "reduce"),
        dtypes=("bool",),
    ),
    "ours-cpu-embedding-bag": FalseAlarm(
        "embedding_bag: the CPU's reference was wrong with scale_grad_by_freq",
        _functional("embedding_bag"),
        Cause.WRONG_VALUES,
        kinds=("combinations", "scale_grad_by_freq"),
        phase="backward",
    ),
    "ours-cpu-chebyshev": FalseAlarm(
        "chebyshev_polynomial_u: the CPU's reference was wrong for NaN",
        ("special.chebyshev_polynomial_u", "special.shifted_chebyshev_polynomial_u"),
        Cause.WRONG_NON_FINITE,
        kinds=("NaN",),
    ),
    "ours-cpu-dropout-mask": FalseAlarm(
        "native_dropout: the CPU's reference had the wrong dtype for empty input",
        ("native_dropout",),
        Cause.WRONG_DTYPE,
        kinds=("empty",),
    ),
}
"""By the id of their finding, which is also the `known_fault` of their problems."""


def is_of_an_older_release(matrix: Matrix, than: str = VERSION) -> bool:
    """Whether an earlier release of this tool judged it. One that names no release is not held to be old."""
    try:
        return Version(matrix.run.tool_version) < Version(than)
    except InvalidVersion:
        return False


def with_false_alarms_marked(matrix: Matrix) -> Matrix:
    """Statuses stay as they were measured."""
    if matrix.environment.backend not in _BACKENDS or not is_of_an_older_release(matrix, _FIXED_IN):
        return matrix
    return replace(matrix, cells=[_marked(cell) if cell.problems else cell for cell in matrix.cells])


def only_false_alarms(cell: Cell) -> bool:
    """Whether all that went wrong in a cell was this tool's mistake."""
    return bool(cell.problems) and all(problem.known_fault in FALSE_ALARMS for problem in cell.problems)


def _marked(cell: Cell) -> Cell:
    def alarm_of(problem: Problem) -> str:
        return next((name for name, alarm in FALSE_ALARMS.items() if _shows(alarm, cell, problem)), "")

    return replace(cell, problems=[replace(x, known_fault=x.known_fault or alarm_of(x)) for x in cell.problems])


def _shows(alarm: FalseAlarm, cell: Cell, problem: Problem) -> bool:
    error = cell.metrics.get("max_abs_error")
    return (
        cell.traits.is_catalogue
        and cell.name in alarm.ops
        and problem.code == alarm.cause.code
        and problem.kind in (alarm.kinds or [problem.kind])
        and cell.dtype in (alarm.dtypes or [cell.dtype])
        and alarm.phase in ("", cell.phase)
        and (alarm.largest_error is None or (isinstance(error, float) and error <= alarm.largest_error))
    )
