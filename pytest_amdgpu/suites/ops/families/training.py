"""What only a real training loop does: autocast's mixes of dtypes, dropout inside a kernel, and ignored targets."""

from dataclasses import replace

import torch

from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Operand
from pytest_amdgpu.suites.ops.families.layout import channels_last
from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds
from pytest_amdgpu.suites.ops.samples import Maker, uniform_operand

_KEEPS_FLOAT32_PARAMETERS = traits.named(r"\w*batch_norm\w*|instance_norm")
"""Autocast leaves these alone, so they get half-precision activations. It runs the other norms in float32."""
_MIXED = "float32 parameters"


def cases(seeds: Seeds) -> Cases:
    """Yields the calls of this op that only come up while a model is trained."""
    if not seeds.dtype.is_floating_point:
        return
    new = Maker(seeds.dtype, seeds.backward)
    if seeds.dtype.itemsize == 2 and _KEEPS_FLOAT32_PARAMETERS(seeds.name):
        yield from _mixed(seeds, new)
    if traits.named("scaled_dot_product_attention")(seeds.name):
        for width, is_causal in ((64, True), (128, False)):
            operands = (new((2, 2, 17, width), 0, 1) for _ in range(3))
            yield "dropout", new.case(*operands, dropout_p=0.4, is_causal=is_causal, **traits.forcing(seeds.name))
    if traits.named(r"nn\.(LSTM|GRU|RNN)")(seeds.name):
        for seed in seeds.take(3, lambda case: case.kwargs.get("num_layers", 1) > 1):
            # With all of it dropped, the result is not left to chance.
            yield "dropout", replace(seed, kwargs={**seed.kwargs, "dropout": 1.0})
            if not seeds.backward:  # GPUs' libraries have no backward in eval mode
                yield "eval mode", replace(seed, kwargs={**seed.kwargs, "dropout": 0.5, "training": False})
    if traits.named("cross_entropy|nll_loss")(seeds.name):
        yield from _ignored_targets(seeds.name, new)


def _mixed(seeds: Seeds, new: Maker) -> Cases:
    for seed in seeds.take(3, lambda case: len(case.operands) > 1):
        yield _MIXED, seed.swap({x: x.holding(x.value.float()) for x in seed.operands[1:]})
    if not seeds.name.startswith("nn.functional."):
        return
    wide = Maker(torch.float32, seeds.backward)
    # MIOpen has kernels for each rank and layout, and chooses among them by the size of a plane.
    for shape in ((8, 32, 14, 14), (2, 8, 65, 33), (16, 64, 7, 7), (16, 8, 33), (2, 4, 3, 9, 9)):
        channels, image = (shape[1],), new(shape)
        for laid_out in filter(None, (image, channels_last(image))):
            for training in (True, False):
                running = wide(channels, grad=False), wide(channels, 0.5, 2, grad=False)
                yield _MIXED, new.case(laid_out, *running, wide(channels), wide(channels), training)


def _ignored_targets(name: str, new: Maker) -> Cases:
    # Padded tokens, and the unlabelled pixels of a segmentation, whose marker is beyond the classes.
    for shape, ignored in (((37, 1031), -100), ((2, 21, 9, 11), 255), ((64, 33), 0)):
        scores = new(shape, -8, 8)
        labels = uniform_operand((shape[0], *shape[2:]), 0, shape[1] - 1, torch.int64, 0).value.clone()
        labels.view(-1)[::3] = labels.view(-1)[-5:] = ignored
        options: list[dict[str, object]] = [{"reduction": reduction} for reduction in ("mean", "sum", "none")]
        options.append({"weight": new((shape[1],), 0.5, 2, grad=False)})
        if "cross_entropy" in name:
            options.append({"label_smoothing": 0.125})
        yield from (("ignored targets", new.case(scores, Operand(labels), ignore_index=ignored, **o)) for o in options)
        nothing_left = Operand(torch.full_like(labels, ignored))
        yield "ignored targets", new.case(scores, nothing_left, ignore_index=ignored, reduction="sum")
