"""The `gradients` and `modes` families."""

from dataclasses import replace

from pytest_amdgpu.ops.families.seeds import Cases, Seeds

_MOST_INPUTS = 6


def gradient_cases(seeds: Seeds) -> Cases:
    """Every backward case has a non-uniform upstream gradient. These vary its layout, and who receives one."""
    if not seeds.backward:
        return
    for seed in seeds.take(2):
        yield "all inputs", seed
        inputs = [operand for operand in seed.operands if operand.requires_grad]
        for wanted in inputs[:_MOST_INPUTS] if len(inputs) > 1 else ():
            yield "one input", seed.swap({x: replace(x, requires_grad=False) for x in inputs if x is not wanted})
        if not seeds.entry.lawful_form.differentiate:
            yield "transposed upstream", replace(seed, upstream="transposed")
            yield "expanded upstream", replace(seed, upstream="expanded")


def mode_cases(seeds: Seeds) -> Cases:
    """Backends register some kernels at the autograd key, so each mode can take another route."""
    if seeds.backward:
        return
    for seed in seeds.take(1):
        # As in a model: made outside the mode, and requiring gradients like parameters.
        tracked = seed.swap({x: replace(x, requires_grad=True) for x in seed.operands if x.base.is_floating_point()})
        if not tracked.operands or seeds.results(tracked) is None:
            tracked = seed
        yield "grad", tracked
        yield "no_grad", replace(tracked, mode="no_grad")
        yield "inference_mode", replace(tracked, mode="inference_mode")
