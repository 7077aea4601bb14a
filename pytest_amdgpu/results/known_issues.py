"""Known issues in PyTorch's own GPU code, which a healthy device shows too.

Each has one record here, which needs no torch, and one signature in `checks/blame/signatures.py`.
"""

from dataclasses import dataclass

from pytest_amdgpu.results.causes import Cause

_TRACKER = "https://github.com/pytorch/pytorch/issues"
_BAD_VIEW = r"view size is not compatible with input tensor's size and stride"
# CUDA's kernel checks the empty tensor's strides, and ROCm's tries to view it.
_NO_LOGSUMEXP = r"LSE is not correctly aligned|shape '\[\w+, \w+\]' is invalid for input of size [0N]"
_FIRST_UNSEEN_TORCH = "2.15"
_BOTH_PHASES = ("forward", "backward")
_OTHER_ANTIALIASING = ("nn.functional.interpolate.bilinear", "nn.functional.interpolate.bicubic")


@dataclass(frozen=True)
class Sign:
    """How an issue shows among the problems of a saved matrix."""

    cause: Cause
    kinds: tuple[str, ...] = ()
    """Empty for any."""
    error_text: str = ""
    """A pattern for torch's own words, if it raises. It also recognises the refusal in a live run."""


def _raises(error_text: str, kinds: tuple[str, ...]) -> Sign:
    return Sign(Cause.RAISED, kinds, error_text)


@dataclass(frozen=True)
class KnownIssue:
    """A bug in PyTorch itself, with the ops, dtypes and signs by which it is recognised."""

    id: str
    title: str
    summary: str
    ops: tuple[str, ...]
    signs: tuple[Sign, ...]
    link: str = ""
    phases: tuple[str, ...] = _BOTH_PHASES
    dtypes: tuple[str, ...] = ()
    """Empty for any."""
    related_ops: tuple[str, ...] = ()
    """These reach the same kernel. Only a probe can tell whether they meet the issue."""
    is_rare: bool = False
    """It takes a call that models hardly make, or its error is too small to matter to one."""
    # The rest stands in for the probe that a saved matrix lacks.
    backends: tuple[str, ...] = ("cuda", "rocm")
    fixed_in: str = ""
    largest_error: float | None = None
    """A bound on the cell's relative error."""

    @property
    def torch(self) -> str:
        """The versions before its fix, or else up to the last one that was looked at."""
        return f"<{self.fixed_in or _FIRST_UNSEEN_TORCH}"

    @property
    def refusal(self) -> str:
        """A pattern for the errors that it raises; empty if there are none."""
        return "|".join(sign.error_text for sign in self.signs if sign.error_text)

    @property
    def is_silent(self) -> bool:
        """Whether it can give a wrong result with no error."""
        return any(sign.cause is not Cause.RAISED for sign in self.signs)

    def applies_to(self, dtype: str, phase: str) -> bool:
        return phase in self.phases and (not self.dtypes or dtype in self.dtypes)

    def explanation(self) -> str:
        blame = f"A known issue of PyTorch itself, not of the device ({self.id}):"
        return " ".join(filter(None, [blame, self.summary, self.link]))


_WITHOUT_WEIGHT = ("arguments: weight", "arguments: combinations")
_ISSUES = (
    KnownIssue(
        "out-strides-ignored",
        "split_with_sizes_copy and _chunk_cat: wrong values when out= is transposed",
        "These copies fill a transposed out= tensor as if it were contiguous, which scrambles it.",
        ("_chunk_cat", "split_with_sizes_copy"),
        (Sign(Cause.WRONG_VALUES, ("forms: out= into a view",)),),
        phases=("forward",),
        is_rare=True,
    ),
    KnownIssue(
        "avg-pool-out-strides",
        "avg_pool2d: wrong values when out= is a view",
        "avg_pool2d fills any out= tensor as if it were contiguous.",
        ("nn.functional.avg_pool2d",),
        (Sign(Cause.WRONG_VALUES, ("forms: out= into a view",)),),
        phases=("forward",),
        is_rare=True,
    ),
    KnownIssue(
        "avg-pool-channels-last-padding",
        "avg_pool2d: wrong gradients for channels-last input",
        "For a channels-last input, the gradient of a padded avg_pool2d is shifted by the padding.",
        ("nn.functional.avg_pool2d",),
        (Sign(Cause.WRONG_VALUES, ("layout: channels-last",)),),
        f"{_TRACKER}/188344",
        phases=("backward",),
        related_ops=("nn.functional.avg_pool1d",),
        fixed_in="2.14",
    ),
    KnownIssue(
        "batch-norm-bias-without-weight",
        "batch_norm and instance_norm: a lost gradient or an error with a bias and no weight",
        "Given a bias and no weight, batch norm's backward raises, or loses the bias's gradient.",
        ("_native_batch_norm_legit", "native_batch_norm", "nn.functional.batch_norm", "nn.functional.instance_norm"),
        (
            Sign(Cause.WRONG_VALUES, _WITHOUT_WEIGHT),
            _raises(r"tensor does not have a device", _WITHOUT_WEIGHT),
            _raises(r"BatchNorm\w+ returned an invalid gradient at index [2N] - got \[[0N]\]", _WITHOUT_WEIGHT),
        ),
        phases=("backward",),
        related_ops=("nn.functional.batch_norm.without_cudnn", "_batch_norm_with_update"),
        is_rare=True,
    ),
    KnownIssue(
        "batch-norm-strided-statistics",
        "batch_norm: non-contiguous running statistics are never updated",
        "batch_norm updates a copy of running statistics that are not contiguous, so they never change.",
        ("nn.functional.batch_norm",),
        (Sign(Cause.WRONG_VALUES, ("layout: stepped",)),),
        f"{_TRACKER}/33867",
        is_rare=True,
    ),
    KnownIssue(
        "batch-norm-with-update-contiguous",
        "_batch_norm_with_update: raises for non-contiguous input",
        "_batch_norm_with_update passes strided operands on to a library that takes only contiguous ones.",
        ("_batch_norm_with_update",),
        (
            _raises(
                r"Expected input->is_contiguous\(|Expected contiguous tensor, but got non-contiguous tensor",
                ("layout: transposed", "layout: permuted", "layout: stepped", "layout: expanded"),
            ),
        ),
        is_rare=True,
    ),
    KnownIssue(
        "rnn-noncontiguous-weight",
        "GRU, LSTM and RNN: raise for a transposed or expanded weight",
        "Recurrent layers raise while packing a transposed or expanded weight for cuDNN or MIOpen.",
        ("nn.GRU", "nn.LSTM", "nn.RNN"),
        (_raises(_BAD_VIEW, ("layout: transposed", "layout: expanded")),),
        is_rare=True,
    ),
    KnownIssue(
        "channel-shuffle-view",
        "channel_shuffle: raises for transposed input",
        "channel_shuffle raises for an input or an upstream gradient whose strides allow no view.",
        ("nn.functional.channel_shuffle",),
        (_raises(_BAD_VIEW, ("layout: transposed", "layout: permuted", "gradients: transposed upstream")),),
    ),
    KnownIssue(
        "aminmax-keepdim",
        "aminmax: ignores keepdim=True without a dim",
        "aminmax over all dimensions ignores keepdim=True.",
        ("aminmax",),
        (Sign(Cause.WRONG_SHAPE, ("arguments: keepdim",)),),
        phases=("forward",),
    ),
    KnownIssue(
        "antialias-empty-batch",
        "Antialiased interpolate: raises for an empty batch",
        "Antialiased resizing of an empty batch fails to launch its kernel.",
        ("_upsample_bilinear2d_aa",),
        (_raises(r"(CUDA|HIP) error: invalid (configuration )?argument", ("shapes: empty",)),),
        related_ops=_OTHER_ANTIALIASING,
        is_rare=True,
    ),
    KnownIssue(
        "antialias-shared-memory",
        "Antialiased interpolate: raises when shrinking a hundredfold",
        "Antialiased shrinking by a factor of a hundred or so asks for more shared memory than a GPU has.",
        ("_upsample_bilinear2d_aa",),
        (
            _raises(
                r"Provided interpolation parameters can not be handled|Too much shared memory required",
                ("shapes: lengths", "shapes: long"),
            ),
        ),
        "https://github.com/pytorch/vision/issues/7671",
        related_ops=_OTHER_ANTIALIASING,
        is_rare=True,
    ),
    KnownIssue(
        "attention-mask-only-gradient",
        "scaled_dot_product_attention: backward raises when only the mask needs a gradient",
        "Fused attention's backward fails if the mask needs a gradient and the query, key and value do not.",
        ("nn.functional.scaled_dot_product_attention",),
        (_raises(_NO_LOGSUMEXP, ("gradients: one input",)),),
        f"{_TRACKER}/148476",
        phases=("backward",),
        related_ops=("nn.functional.scaled_dot_product_attention.efficient",),
        fixed_in="2.14",
        is_rare=True,
    ),
    KnownIssue(
        "float32-one-sixth",
        "hardsigmoid and hardswish: only float32's accuracy in float64",
        "In float64, hardsigmoid and hardswish multiply by a float32 sixth, and so are off by 3e-8.",
        ("nn.functional.hardsigmoid", "nn.functional.hardswish"),
        (Sign(Cause.WRONG_VALUES),),
        phases=("forward",),
        dtypes=("float64",),
        largest_error=3.1e-8,
        is_rare=True,
    ),
    KnownIssue(
        "half-mean-count-overflow",
        "nanmean and masked.mean: 0 for long input in float16",
        "A float16 nanmean or masked mean of 65,520 elements or more is 0, since their count overflows.",
        ("masked.mean", "nanmean"),
        (Sign(Cause.WRONG_VALUES, ("shapes: long", "shapes: realistic")),),
        phases=("forward",),
        dtypes=("float16",),
    ),
    KnownIssue(
        "grid-sample-half-coordinates",
        "grid_sample: wrong gradients for large images in float16",
        "grid_sample's backward rounds pixel coordinates to float16, and may take the slope of the next pixel.",
        ("grid_sampler_2d",),
        (Sign(Cause.WRONG_VALUES, ("shapes: lengths",)),),
        "https://github.com/pytorch/pytorch/pull/120543",
        phases=("backward",),
        dtypes=("float16",),
        related_ops=("nn.functional.grid_sample",),
    ),
    KnownIssue(
        "zeta-underflow-nan",
        "special.zeta: NaN for large values in float32",
        "special.zeta gives NaN where its float32 result should underflow to 0.",
        ("special.zeta",),
        (Sign(Cause.WRONG_NON_FINITE, ("values: large",)),),
        phases=("forward",),
        dtypes=("float32",),
        is_rare=True,
    ),
    KnownIssue(
        "eig-overwrites-input",
        "linalg.eig and eigvals: overwrite a column-major input",
        "linalg.eig and eigvals overwrite a column-major input.",
        ("linalg.eig", "linalg.eigvals"),
        (Sign(Cause.CHANGES_INPUT, ("layout: transposed",)),),
        backends=("cuda",),  # ROCm's builds had another solver when this was seen
    ),
)
KNOWN_ISSUES = {issue.id: issue for issue in _ISSUES}


def suspects(op: str, dtype: str, phase: str) -> list[KnownIssue]:
    """The issues that a cell of the ops suite could meet."""
    return [issue for issue in _ISSUES if op in issue.ops + issue.related_ops and issue.applies_to(dtype, phase)]
