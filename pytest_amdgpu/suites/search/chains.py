"""Generates short chains of ops for the compiler to fuse, on floats and on integers."""

import re

from pytest_amdgpu.suites.compiling.chains import POINTWISE, REDUCTIONS
from pytest_amdgpu.suites.search.building import Target
from pytest_amdgpu.suites.search.choices import Draw
from pytest_amdgpu.suites.search.tasks import CompileChain

_MOST_LINKS = 5
# None overflows in five steps, and no divisor is zero. Signs are mixed, since languages round division differently.
_ON_INTEGERS = (
    *("h // divisors", "h % divisors", "h // page_size", "h % page_size", "h // 7", "h // -8", "h % 16", "h % -5"),
    *("torch.fmod(h, divisors)", "torch.div(h, divisors, rounding_mode='trunc')", "(h + 7) // 8 * 8"),
    *(
        "h >> 3",
        "(h & 4095) << 33",
        "h & offsets",
        "h | 21",
        "h ^ offsets",
        "~h",
        "-h",
        "h.abs()",
        "h.sign() * offsets",
    ),
    *("h + (large >> 8)", "h - positions[..., None]", "h % 4099 * divisors", "h.clamp(-100, 2**33)"),
    *("torch.where(h > offsets, h, divisors)", "torch.maximum(h, offsets)", "h + (h % 3 == 0)"),
    *("((h % 30011).int() * 3 // 7).long()", "(h % 256).to(torch.uint8).long() + offsets", "h.flip(1) + h.roll(1, -1)"),
    *("(h % 1009).cumsum(-1)", "h + (h % 1009).sum(1, keepdim=True)", "h - h.amax(-1, keepdim=True)"),
    *("h.gather(-1, offsets % h.shape[-1])", "h + torch.arange(h.shape[-1], device=h.device) // 3"),
)


def chain(target: Target, draw: Draw) -> CompileChain:
    """Draws one chain of ops, as a task that compiles and checks it."""
    is_integer = target.dtype == "int64"
    links = _ON_INTEGERS if is_integer else (*POINTWISE, *REDUCTIONS, *REDUCTIONS)
    count = draw.number("the number of links", range(2, _MOST_LINKS + 1))
    names = ["offsets" if is_integer else "x", *(f"h{n + 1}" for n in range(count))]
    lines = [f"{names[n + 1]} = " + re.sub(r"\bh\b", names[n], draw.pick(f"link {n}", *links)) for n in range(count)]
    batch, tokens = draw.size("the batch", 2, most=64), draw.size("the number of tokens", 3, 2, 4096)
    width = draw.size("the width", 8, 2, 2**14)
    draw.elements = 8 * batch * tokens * width
    is_dynamic = draw.flag("`dynamic`")
    return CompileChain(tuple(lines), target.dtype, target.backward, (batch, tokens, width), is_dynamic)
