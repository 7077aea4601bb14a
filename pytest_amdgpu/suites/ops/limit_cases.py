"""The `limits` family: calls beyond what 32 bits can count, in threads, elements or bytes.

Each input repeats a few rows over and over, and so must the result. The CPU computes only those few rows, so these
cases are judged apart from the other families, whose every element has a reference.
"""

import math
from typing import NamedTuple

FAMILY = "limits"


class Limit(NamedTuple):
    """An op on `x`, whose rows don't affect one another. `w(*shape)` makes a weight."""

    expression: str
    thin: tuple[int, ...]
    """The shape of a row when there are millions. A width of 3 keeps kernels off their vectorised paths."""
    wide: tuple[int, ...]
    """That for billions of elements."""
    growth: int = 1
    """How many times as large as its input the result is."""


def _by_rows(expression: str) -> Limit:
    return Limit(expression, (3,), (1021,))


def _by_images(expression: str, growth: int = 1) -> Limit:
    """Too many images make MIOpen loop on the host for minutes, so these are only tried on large ones."""
    return Limit(expression, (), (8, 126, 130), growth)


_F = "nn.functional."
_LAST = "x.contiguous(memory_format=torch.channels_last)"
LIMITS = {
    f"{_F}layer_norm": _by_rows("F.layer_norm(x, x.shape[1:], w(x.shape[1]), w(x.shape[1]))"),
    f"{_F}rms_norm": _by_rows("F.rms_norm(x, x.shape[1:], w(x.shape[1]), 1e-5)"),
    f"{_F}group_norm": Limit("F.group_norm(x, 1)", (1, 3), (8, 1021)),
    "softmax": _by_rows("x.softmax(1)"),
    "log_softmax": _by_rows("x.log_softmax(1)"),
    "sum": _by_rows("x.sum(1)"),
    "var": _by_rows("x.var(1)"),
    "amax": _by_rows("x.amax(1)"),
    "cumsum": Limit("x.cumsum(1)", (3,), (31,)),
    "sort": Limit("x.sort(1).values", (3,), ()),
    "topk": Limit("x.topk(2, 1).values", (3,), ()),
    "mm": Limit("x @ w(x.shape[1], x.shape[1])", (3,), (32,)),
    f"{_F}linear": Limit("F.linear(x, w(x.shape[1], x.shape[1]), w(x.shape[1]))", (3,), (32,)),
    "bmm": Limit("torch.bmm(x, x.mT)", (1, 3), (16, 16)),
    "add": Limit("x + w(x.shape[1])", (), (1021,)),
    "cat": Limit("torch.cat([x, x], 1)", (), (1021,), 2),
    "flip": Limit("x.flip(1)", (), (1021,)),
    f"{_F}conv2d": _by_images("F.conv2d(x, w(8, 1, 1, 1), groups=8)"),
    f"{_F}avg_pool2d": _by_images("F.avg_pool2d(x, 2)"),
    f"{_F}max_pool2d": _by_images("F.max_pool2d(x, 2)"),
    f"{_F}pad.reflect": _by_images('F.pad(x, (1, 1, 1, 1), "reflect")'),
    f"{_F}interpolate.nearest": _by_images(f"F.interpolate({_LAST}, scale_factor=2)", 4),
    f"{_F}interpolate.bilinear": _by_images('F.interpolate(x, scale_factor=2, mode="bilinear")', 4),
}


class Extent(NamedTuple):
    """How far one case goes."""

    kind: str
    row: tuple[int, ...]
    rows: int
    elements: int
    """Of the input or the result, whichever is larger."""


def extents_of(name: str, dtype: str, backward: bool, depth: str) -> list[Extent]:
    """The cases of a cell, the smallest first. Launches depend little on the dtype, so most are in float16 alone."""
    limit, found = LIMITS.get(name), []
    is_usual = dtype == "float16" or (dtype == "float32" and not backward)
    if limit is None or depth == "quick" or "float" not in dtype or not (is_usual or depth == "full"):
        return []
    is_half = "16" in dtype
    # A kernel that gives each row 512 threads, or a wave of 64, then launches over 2^32.
    for power in (23, 26)[: 1 + is_half] if limit.thin else ():
        rows = 2**power + 3
        found.append(Extent(f"over 2^{power} rows", limit.thin, rows, rows * math.prod(limit.thin)))
    if limit.wide and is_half:
        row = math.prod(limit.wide) * limit.growth
        rows = 2**31 // row + 3
        found.append(Extent("over 2^31 elements and 2^32 bytes", limit.wide, rows, rows * row))
    return found


class LimitCell(NamedTuple):
    """A cell's cases, and what decides whether the larger ones may run."""

    name: str
    dtype: str
    backward: bool
    extents: list[Extent]
    why_no_gigabytes: str = ""
    is_on_the_host: bool = False
    """Whether the device is a processor, which has no watchdog and no memory of its own."""
    sharers: int = 1
    """How many processes of this run use the device and the host."""
