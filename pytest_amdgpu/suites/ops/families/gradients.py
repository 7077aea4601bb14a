"""Every backward case has a non-uniform upstream gradient. These vary its layout, and who receives a gradient."""

from dataclasses import replace

from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds

_MOST_INPUTS = 6


def cases(seeds: Seeds) -> Cases:
    """Yields backward cases for all inputs and for each alone, and with other upstream layouts."""
    if not seeds.backward:
        return
    for seed in seeds.take(2):
        yield "all inputs", seed
        inputs = [operand for operand in seed.operands if operand.requires_grad]
        for wanted in inputs[:_MOST_INPUTS] if len(inputs) > 1 else ():
            yield "one input", seed.swap({x: replace(x, requires_grad=False) for x in inputs if x is not wanted})
        if not seeds.entry.invariants.differentiate:
            yield "transposed upstream", replace(seed, upstream="transposed")
            yield "expanded upstream", replace(seed, upstream="expanded")
