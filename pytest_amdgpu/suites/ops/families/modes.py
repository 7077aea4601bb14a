"""Backends register some kernels at the autograd key, so each of autograd's modes can take another route."""

from dataclasses import replace

from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds


def cases(seeds: Seeds) -> Cases:
    """Yields a sample under `no_grad` and under `inference_mode`."""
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
