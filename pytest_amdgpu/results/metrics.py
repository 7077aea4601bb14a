"""The figures that a case may measure. They end up in a cell's `metrics`, so their names never change."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

BLOCKED, UNKNOWN, FALLS_BACK, CLEAR = VERDICTS = ("blocked", "unknown", "falls back", "no known blocker")
"""The values of a cell's `prediction`, which are saved and so never change. The first that applies is the verdict."""


class WrongOp(TypedDict):
    """An op of a model that gave a wrong result, and where it was called."""

    op: str
    module: str
    phase: str


class RaisingOp(WrongOp):
    """An op of a model that raised an error on the device."""

    status: str
    cause: str
    error: str


class TargetPrediction(TypedDict):
    """What is predicted for a test or a program on one ROCm card."""

    target: str
    """As --amd-target takes it."""
    card: str
    arch: str
    system: str
    build: str
    """The torch that the prediction assumes."""
    triton: str
    """The version that compiled its Triton kernels. Empty if it has none."""
    prediction: str
    reasons: list[str]
    peak_bytes: int
    memory_bytes: int


class Metrics(TypedDict, total=False):
    """What one case measured. A saved cell may hold other names too, from an older or a newer release."""

    # Accuracy
    max_abs_error: float
    max_rel_error: float
    max_output_error: float
    max_gradient_error: float
    output_error: float
    error: float
    loss: list[float]
    cpu_loss: list[float]
    flushes: Mapping[str, Any]
    first_wrong_module: str
    first_wrong_op: str
    wrong_ops: list[WrongOp]
    raising_ops: list[RaisingOp]
    smallest_block: list[str]
    trigger: str
    """What a failure of the search needs, as a clause: `the filter is 1 x 1 and the input is not contiguous`."""
    # Coverage
    cases: int
    steps: int
    ops_checked: int
    ops_unchecked: dict[str, int]
    about_the_model: list[str]
    not_checked: list[str]
    models: list[str]
    """The real models that make the calls which failed, such as `timm/resnet50`."""
    mapped_calls: Mapping[str, Any]
    # Placement
    fallbacks: Sequence[Mapping[str, Any]]
    fallback_share: float
    provider: str
    cpu_nodes: Any
    # Speed
    samples_per_second: float
    reference_samples_per_second: float
    steps_per_second: float
    quartiles: list[float]
    batch_size: int
    step_seconds: float
    first_step_seconds: float
    round_seconds: list[float]
    phase_seconds: dict[str, float]
    cpu_speedup: float
    float16_speedup: float
    loaders: dict[str, float]
    shape: str
    seconds: float
    search_seconds: float
    floor_seconds: float
    share_of_floor: float
    float32_flops: float
    flops: float
    # Memory
    bytes: Any
    """Free memory, or a device's bandwidth."""
    peak_bytes: int | None
    emptied_bytes: int | None
    growth_per_step: Mapping[str, float | None]
    largest_batch: int
    limited_by: str
    # Predictions
    prediction: str
    blockers: list[str]
    reasons: list[str]
    causes: list[dict[str, Any]]
    targets: list[TargetPrediction]
    # The device and its software
    versions: dict[str, str]
    compiler: str
    library: str
    cards: list[int]
    gpu_reset: bool
    workaround: str
    call_seconds: float
