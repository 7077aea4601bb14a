"""The limits of a launch grid. Two of its dimensions hold 65,535, and a kernel may map any size onto them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from pytest_amdgpu.base import sample_data
from pytest_amdgpu.numerics.scripts import literal
from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand, Resize
from pytest_amdgpu.suites.ops.families import grid_calls
from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds
from pytest_amdgpu.suites.ops.samples import Maker

_EDGE, _FAR = 2**16, 2**20 + 3
_ROW_CATEGORIES = ("reduction", "normalisation", "sorting", "fft")
_SLOW_BY_ROW = traits.named(
    r"(nan)?quantile|mode|kthvalue|(masked\.|nan)?median|unique\w*|masked\.\w+|(masked\.)?cumprod"
)
"""The CPU takes seconds over a million rows, or they are made of other ops that go that far."""
_SLOW_BY_ELEMENT = traits.named(r"special\.\w+|\w*gamma\w*|i0|erfinv|lcm|gcd")
_LOOPS_ON_THE_HOST = traits.named(r"conv(_transpose)?\dd|nn\.(LSTM|GRU|RNN)\w*|linalg\.svdvals")
"""Some of MIOpen's and hipSOLVER's algorithms launch kernels for each image or matrix, so 2^20 would take minutes."""


@dataclass(frozen=True)
class Sweep:
    what: str
    build: Callable[[int], Case]
    goes_far: bool = True


def cases(seeds: Seeds) -> Cases:
    """Yields calls with one size beyond what a dimension of a launch grid holds."""
    if seeds.depth == "quick":
        return
    new = Maker(seeds.dtype, seeds.backward)
    written = [Sweep(what, partial(build, new), far) for what, build, far in grid_calls.for_op(seeds.name, new)]
    for number, sweep in enumerate(written or _derived(seeds)):
        # Whatever fails from some size on fails at the largest. The exact limit is for sizes that wrap round to 0.
        sides = (_EDGE - 1, _EDGE, _EDGE + 1) if written and not number else (_EDGE + 1,) if written else (_EDGE,)
        if seeds.backward and seeds.depth != "full":
            sides = sides[-1:]
        if seeds.category != "elementwise":
            yield from ((f"about 2^16 {sweep.what}", _sized(sweep, size)) for size in sides)
        if sweep.goes_far or (seeds.depth == "full" and not _LOOPS_ON_THE_HOST(seeds.name)):
            yield f"over 2^20 {sweep.what}", _sized(sweep, _FAR)


def _sized(sweep: Sweep, size: int) -> Case:
    return replace(sweep.build(size), resize=Resize(size, sweep.build))


def _derived(seeds: Seeds) -> Iterator[Sweep]:
    """For ops of one tensor, from a sample of their own."""
    if any(trait(seeds.name) for trait in (traits.needs_structured_input, traits.trusts_its_shapes)):
        return
    if traits.counts_with_its_values(seeds.name) or traits.multiplies_along(seeds.name):
        return
    if seeds.category == "elementwise" and not seeds.backward and not _SLOW_BY_ELEMENT(seeds.name):
        for seed in seeds.take(1, lambda case: len({x.value.shape for x in case.operands}) == 1):
            yield Sweep("elements", partial(_repeated, seed))
    if seeds.category in _ROW_CATEGORIES:
        for seed in seeds.take(1, partial(_takes_a_dim, seeds)):
            goes_far = not _SLOW_BY_ROW(seeds.name) and (not seeds.backward or seeds.category == "normalisation")
            yield Sweep("rows", partial(_rows, seeds, seed), goes_far)


def _repeated(seed: Case, count: int) -> Case:
    """Its own values over and over, which keeps them in the op's domain."""
    return seed.swap({operand: _cycled(operand, (count,)) for operand in seed.operands})


def _takes_a_dim(seeds: Seeds, case: Case) -> bool:
    parameters = seeds.entry.signatures.parameters(case)
    sets_a_length = any(parameters[name].value_in(case) is not None for name in ("n", "s") if name in parameters)
    return len(case.operands) == 1 and "dim" in parameters and not sets_a_length


def _rows(seeds: Seeds, seed: Case, count: int) -> Case:
    dim = seeds.entry.signatures.parameters(seed)["dim"]
    case = dim.set_in(seed, (1,) if isinstance(dim.value_in(seed), list | tuple) else 1)
    return case.swap({seed.operands[0]: _cycled(seed.operands[0], (count, 2))})


def _cycled(operand: Operand, shape: tuple[int, ...]) -> Operand:
    flat = operand.value.reshape(-1)
    # An odd period, so that an index which wraps round lands on another value.
    period = flat[: min(len(flat) - 1 + len(flat) % 2, 61)]
    recipe = f"cycled({literal(period)}, {shape})"
    return operand.holding(sample_data.cycled(period, shape), recipe)
