"""The signature of each known issue in `results/known_issues.py`: its trigger, its probe and its repair, together.

The probes of silent issues call backward kernels directly, since they may run inside autograd's engine, or below it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_amdgpu.checks.blame.evidence import CPU, Arguments, Evidence, Probe


@dataclass(frozen=True)
class Signature:
    """How to recognise one known issue on a live device."""

    trigger: Callable[[Arguments], bool]
    """Whether a call's arguments set it off."""
    probe: Callable[[Probe], bool]
    """Whether a tiny program gets the issue's own wrong answer or error, and the nearest healthy call the right one."""
    repair: Callable[[Evidence], None] | None = None
    """For a silent issue, undoes it and nothing else. It explains a wrong result only if that is then right."""
    wrong_in: Mapping[str, str] = field(default_factory=dict)
    """The aten ops whose results it spoils, each with the op for the probe to try, or "" for the issue's first."""
    raised_by: Mapping[str, str] = field(default_factory=dict)
    """The same for the calls that raise its error, as patterns, since most of the messages are common ones."""


SIGNATURES: dict[str, Signature] = {}
aten = torch.ops.aten
_HALF_OVERFLOW = 65_520
_STEEP_SHRINKING = 32
_FLOAT32_SIXTH_ERROR = 6 * torch.tensor(1 / 6, dtype=torch.float32, device="cpu").item() - 1


def as_list(value: Any) -> list[Any]:
    """Makes a list of an argument that may be one value or several."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _any_strided(*values: Any) -> bool:
    return any(isinstance(x, Tensor) and not x.is_contiguous() for value in values for x in as_list(value))


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


# Copies and pooling into an out= view


def _out_strides(probe: Probe) -> bool:
    values = torch.tensor([[1, 0, 0], [4, 5, 0]], device=CPU)

    def memory_after_filling(lay_out: Callable[[Tensor], Tensor]) -> Tensor:
        x, memory = probe.tensor(values), probe.tensor([3] * 6)
        if probe.op == "_chunk_cat":
            torch._chunk_cat([x], 0, 2, out=lay_out(memory))
        elif probe.op == "split_with_sizes_copy":
            torch.split_with_sizes_copy(x, [2], out=[lay_out(memory)])
        else:
            aten.avg_pool2d.out(x[None, None], [1, 1], out=lay_out(memory)[None, None])
        return memory

    layouts = (lambda memory: memory.view(2, 3), lambda memory: memory.view(3, 2).T)
    in_order = probe.reference.tensor(values).flatten()
    return all(probe.is_close(memory_after_filling(lay_out), in_order) for lay_out in layouts)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _read_out_as_contiguous(evidence: Evidence) -> None:
    actual = evidence.actual
    for out in as_list(evidence.arguments["out"]):
        if out.is_contiguous():
            continue
        name, (before, after) = evidence.afterwards(out), evidence.memory(out)
        written = slice(out.storage_offset(), out.storage_offset() + out.numel())
        values = after[written].clone().view(out.shape)
        after[written] = before[written]
        if _is_same(after, before):  # nothing else was written
            if "output" in actual and _is_same(actual["output"], actual[name]):
                actual["output"] = values
            actual[name] = values
            evidence.excuse_writes_around(out)


SIGNATURES["out-strides-ignored"] = Signature(
    trigger=lambda a: _any_strided(a.get("out")),
    probe=_out_strides,
    repair=_read_out_as_contiguous,
    wrong_in={"_chunk_cat": "_chunk_cat", "split_with_sizes_copy": "split_with_sizes_copy"},
)


SIGNATURES["avg-pool-out-strides"] = Signature(
    trigger=lambda a: _any_strided(a.get("out")),
    probe=_out_strides,
    repair=_read_out_as_contiguous,
    wrong_in={"avg_pool2d": ""},
)


# Average pooling's gradient


def _pads_channels_last(arguments: Arguments) -> bool:
    x = arguments["input"]
    channels_are_innermost = (
        x.dim() > 2 and 0 < x.stride(1) <= x.stride(-1) <= x.stride(2) and x.stride(1) < x.stride(2)
    )
    return channels_are_innermost and any(as_list(arguments.get("padding")))


def _shifted_pool_gradient(probe: Probe) -> bool:
    def gradient(on: Probe, padding: int, channels_last: bool) -> Tensor:
        side = 7 + 2 * padding
        upstream = torch.zeros(1, 2, side, side, device=CPU)
        upstream[0, :, 3, 4] = torch.tensor([9.0, -18.0], device=CPU)  # far from the edges
        x = on.data(1, 9, 9, 2).permute(0, 3, 1, 2) if channels_last else on.data(1, 2, 9, 9)
        found: Tensor = aten.avg_pool2d_backward(
            on.tensor(upstream), x, [3, 3], [1, 1], [padding] * 2, False, True, None
        )
        return found

    return (
        probe.is_right(partial(gradient, padding=0, channels_last=True))
        and probe.is_right(partial(gradient, padding=1, channels_last=False))
        and probe.is_close(gradient(probe, 1, True), gradient(probe.reference, 1, False).roll((1, 1), (2, 3)))
    )


def _shift_gradient_back(evidence: Evidence) -> None:
    x = evidence.arguments["input"]
    name = evidence.gradient(x)
    repaired = evidence.expected[name].clone()  # its last rows and columns were shifted out of sight
    target, source = repaired, evidence.actual[name]
    for dim, padding in zip(range(2, x.dim()), as_list(evidence.arguments["padding"]) * 2, strict=False):
        kept = max(source.shape[dim] - padding, 0)
        target, source = target.narrow(dim, 0, kept), source.narrow(dim, source.shape[dim] - kept, kept)
    target.copy_(source)
    evidence.actual[name] = repaired


SIGNATURES["avg-pool-channels-last-padding"] = Signature(
    trigger=_pads_channels_last,
    probe=_shifted_pool_gradient,
    repair=_shift_gradient_back,
    wrong_in={"avg_pool2d_backward": ""},
)


# Batch norm


def _wants_bias_gradient_only(arguments: Arguments) -> bool:
    wanted = arguments["output_mask"][2] if "output_mask" in arguments else _needs_gradient(arguments.get("bias"))
    return arguments.get("weight") is None and bool(wanted)


def _bias_without_weight(probe: Probe) -> bool:
    def gradients(on: Probe, shape: tuple[int, ...], weighted: bool) -> Any:
        x, upstream, ones = on.data(*shape), on.data(*shape) ** 2, [1] * shape[1]
        weight = on.tensor(ones) if weighted else None
        _, *saved = aten.native_batch_norm(x, weight, on.tensor(ones), None, None, True, 0.1, 1e-5)
        return aten.native_batch_norm_backward(
            upstream, x, weight, None, None, *saved, True, 1e-5, [True, weighted, True]
        )

    def shows(shape: tuple[int, ...]) -> bool:
        if probe.refuses(lambda on: gradients(on, shape, False)[0]):
            return True
        of_bias = gradients(probe, shape, False)[2]
        return of_bias is None or not of_bias.cpu().any()

    shapes = ((3, 1), (3, 2, 2, 2))  # they take different kernels
    is_healthy = all(
        probe.is_close(gradients(probe, s, True)[2], gradients(probe.reference, s, True)[2]) for s in shapes
    )
    return is_healthy and any(map(shows, shapes))


def _restore_bias_gradient(evidence: Evidence) -> None:
    name = evidence.gradient(evidence.arguments["bias"])
    evidence.excuse(name, ~evidence.actual[name].any())


SIGNATURES["batch-norm-bias-without-weight"] = Signature(
    trigger=_wants_bias_gradient_only,
    probe=_bias_without_weight,
    repair=_restore_bias_gradient,
    wrong_in={"native_batch_norm_backward": "", "batch_norm_backward": ""},
    raised_by={r"batch_norm_backward|BatchNorm\w*Backward": ""},
)


def _updates_strided_statistics(arguments: Arguments) -> bool:
    return bool(arguments.get("training")) and _any_strided(arguments.get("running_mean"), arguments.get("running_var"))


def _strided_statistics(probe: Probe) -> bool:
    def running_mean(on: Probe, step: int) -> Tensor:
        mean, variance, weight, bias = on.tensor([5] * 2 * step)[::step], *(on.tensor([1, 1]) for _ in range(3))
        F.batch_norm(on.data(3, 2, 4), mean, variance, weight, bias, training=True, momentum=0.5)
        return mean

    return probe.is_right(partial(running_mean, step=1)) and probe.is_close(running_mean(probe, 2), [5, 5])


def _update_statistics(evidence: Evidence) -> None:
    for statistic in (evidence.arguments["running_mean"], evidence.arguments["running_var"]):
        name = evidence.afterwards(statistic)
        if not statistic.is_contiguous() and name in evidence.actual:
            evidence.excuse(name, (evidence.actual[name] == statistic).all())


SIGNATURES["batch-norm-strided-statistics"] = Signature(
    trigger=_updates_strided_statistics,
    probe=_strided_statistics,
    repair=_update_statistics,
    wrong_in=dict.fromkeys(("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), ""),
)


def _update_wants_contiguous(probe: Probe) -> bool:
    def output(on: Probe, transposed: bool = False, step: int = 1) -> Tensor:
        x = on.data(3, 2, 4, 3).mT if transposed else on.data(3, 2, 3, 4)
        weight, others = on.tensor([1] * 2 * step)[::step], [on.tensor([1, 1]) for _ in range(3)]
        result: Tensor = aten._batch_norm_with_update(x, weight, *others, 0.1, 1e-5)[0]
        return result

    strided = (partial(output, transposed=True), partial(output, step=2))
    return probe.is_right(output) and any(map(probe.refuses, strided))


SIGNATURES["batch-norm-with-update-contiguous"] = Signature(
    trigger=lambda a: _any_strided(*a.values()),
    probe=_update_wants_contiguous,
    raised_by={"_batch_norm_with_update": ""},
)


# Recurrent layers


def _rnn_weight(probe: Probe) -> bool:
    def output(on: Probe, transposed: bool = False) -> Tensor:
        layer = getattr(torch.nn, on.op.removeprefix("nn."))(4, 5, device="meta")
        weights = {name: on.data(*weight.shape) / 2 for name, weight in layer.named_parameters()}
        if transposed:
            weights["weight_ih_l0"] = on.data(*reversed(layer.weight_ih_l0.shape)).T
        result: Tensor = torch.func.functional_call(layer, weights, (on.data(2, 3, 4),))[0]
        return result

    return probe.is_right(output, steps=4) and probe.refuses(partial(output, transposed=True))


SIGNATURES["rnn-noncontiguous-weight"] = Signature(
    trigger=lambda a: _any_strided(*(value for value in a.values() if isinstance(value, list))),
    probe=_rnn_weight,
    raised_by={"^gru$": "nn.GRU", "^lstm$": "nn.LSTM", "^rnn_(tanh|relu)$": "nn.RNN"},
)


# channel_shuffle


def _shuffle_view(probe: Probe) -> bool:
    return probe.is_right(lambda on: F.channel_shuffle(on.data(2, 4, 2, 3), 2)) and probe.refuses(
        lambda on: F.channel_shuffle(on.data(2, 4, 3, 2).mT, 2)
    )


SIGNATURES["channel-shuffle-view"] = Signature(
    trigger=lambda a: _any_strided(a["input"], a.get("grad_output")),
    probe=_shuffle_view,
    raised_by={"channel_shuffle|ChannelShuffleBackward": ""},
)


# aminmax


def _aminmax_keepdim(probe: Probe) -> bool:
    x = probe.tensor([[1, 0, 2], [4, 3, 5]])
    extremes = probe.reference.tensor([0, 5])
    return probe.is_right(lambda on: torch.aminmax(x.to(on.device), dim=1, keepdim=True).min) and all(
        map(probe.is_close, torch.aminmax(x, keepdim=True), extremes)
    )


def _keep_dimensions(evidence: Evidence) -> None:
    for name, expected in evidence.expected.items():
        if evidence.actual[name].dim() == 0 and evidence.actual[name].dtype == expected.dtype:
            evidence.excuse_shape(name)


SIGNATURES["aminmax-keepdim"] = Signature(
    trigger=lambda a: a.get("dim") is None and bool(a.get("keepdim")) and a["input"].dim() > 0,
    probe=_aminmax_keepdim,
    repair=_keep_dimensions,
    wrong_in={"aminmax": ""},
)


# Antialiased resizing


def _shrunk(on: Probe, batch: int = 1, height: int = 12) -> Tensor:
    mode = "bicubic" if "bicubic" in on.op else "bilinear"
    x = on.data(batch, 1, height, 4)
    if x.is_cpu:  # it has no half-precision kernel
        x = x.double()
    return F.interpolate(x, (3, 3), mode=mode, antialias=True)


def _shrinks_steeply(arguments: Arguments) -> bool:
    if sizes := arguments.get("output_size") or arguments.get("size"):
        sides = zip(arguments["input"].shape[-2:], as_list(sizes) * 2, strict=False)
        return any(before >= _STEEP_SHRINKING * after for before, after in sides)
    scales = arguments.get("scale_factors") or arguments.get("scale_factor") or 1
    return bool(min(as_list(scales)) <= 1 / _STEEP_SHRINKING)


SIGNATURES["antialias-empty-batch"] = Signature(
    trigger=lambda a: a.get("antialias", True) and a["input"].numel() == 0,
    probe=lambda probe: probe.is_right(_shrunk) and probe.refuses(partial(_shrunk, batch=0)),
    raised_by={r"_upsample_bi\w+2d_aa": ""},
)


SIGNATURES["antialias-shared-memory"] = Signature(
    trigger=lambda a: a.get("antialias", True) and _shrinks_steeply(a),
    probe=lambda probe: probe.is_right(_shrunk) and probe.refuses(partial(_shrunk, height=6000)),
    raised_by={r"_upsample_bi\w+2d_aa|UpsampleBi\w+2DAaBackward": ""},
)


# Attention


def _only_the_mask_needs_a_gradient(arguments: Arguments) -> bool:
    others = (arguments.get(name) for name in ("input", "key", "value"))
    return _needs_gradient(arguments.get("attn_mask")) and not any(map(_needs_gradient, others))


def _mask_only_gradient(probe: Probe) -> bool:
    def gradient(on: Probe, of_query_too: bool) -> Tensor:
        # Keep several heads. With one, PyTorch skips the check that raises, and the kernel reads a null pointer.
        query, key, mask = on.data(4, 4, 3, 8), on.data(4, 4, 6, 8), on.data(3, 6).requires_grad_()
        with torch.enable_grad():
            output = F.scaled_dot_product_attention(query.requires_grad_(of_query_too), key, key, mask)
            return torch.autograd.grad(output, mask, on.data(4, 4, 3, 8))[0]

    return probe.is_right(partial(gradient, of_query_too=True), steps=4) and probe.refuses(
        partial(gradient, of_query_too=False)
    )


SIGNATURES["attention-mask-only-gradient"] = Signature(
    trigger=_only_the_mask_needs_a_gradient,
    probe=_mask_only_gradient,
    raised_by={"efficient_attention_backward|EfficientAttentionBackward": ""},
)


# hardsigmoid and hardswish


def _one_sixth(probe: Probe) -> bool:
    function = F.hardswish if "hardswish" in probe.op else F.hardsigmoid
    x = probe.data(9) * 2.9
    return probe.is_close(function(x), function(x.cpu()) * (1 + _FLOAT32_SIXTH_ERROR))


def _use_an_exact_sixth(evidence: Evidence) -> None:
    evidence.excuse_everywhere(lambda actual, right: actual.isclose(right * (1 + _FLOAT32_SIXTH_ERROR), 1e-9, 1e-14))


SIGNATURES["float32-one-sixth"] = Signature(
    trigger=lambda a: a["input"].dtype == torch.float64,
    probe=_one_sixth,
    repair=_use_an_exact_sixth,
    wrong_in={"hardsigmoid": "nn.functional.hardsigmoid", "hardswish": "nn.functional.hardswish"},
)


# Means in float16


def _counts_beyond_half(arguments: Arguments) -> bool:
    if "other" not in arguments:
        return bool(arguments["input"].numel() >= _HALF_OVERFLOW)
    count = arguments["other"]  # the division into which the mean decomposes
    is_count = isinstance(count, Tensor) and count.dtype == torch.int64
    return is_count and bool((count.cpu() >= _HALF_OVERFLOW).any())


def _mean_count(probe: Probe) -> bool:
    def mean(count: int) -> Tensor:
        x = probe.tensor(torch.full((count,), 0.5, device=CPU))
        if probe.op == "nanmean":
            return x.nanmean()
        return torch.masked.mean(x, mask=torch.ones(count, dtype=torch.bool, device=CPU).to(probe.device))

    return probe.is_close(mean(65_024), 0.5) and probe.is_close(mean(66_000), 0.0)


def _count_without_overflow(evidence: Evidence) -> None:
    x, mask = evidence.arguments["input"], evidence.arguments.get("mask")
    counted = ~x.isnan() if evidence.op == "nanmean" else torch.tensor(True) if mask is None else mask
    counts = counted.expand(x.shape).sum(evidence.arguments.get("dim"))
    # A sum that overflows too gives inf / inf.
    sum_overflows = evidence.expected["output"].double().abs().reshape(counts.shape) * counts >= _HALF_OVERFLOW
    evidence.excuse_everywhere(
        lambda actual, _: (
            (counts >= _HALF_OVERFLOW).reshape(actual.shape)
            & torch.where(sum_overflows.reshape(actual.shape), actual.isnan(), actual == 0)
        )
    )


SIGNATURES["half-mean-count-overflow"] = Signature(
    trigger=_counts_beyond_half,
    probe=_mean_count,
    repair=_count_without_overflow,
    wrong_in={"div": "nanmean", "nanmean": "nanmean"},
)


# grid_sample


def _half_coordinates(probe: Probe) -> bool:
    row = torch.zeros(1, 1, 1, 1025, device=CPU)
    row[..., 625:628] = torch.tensor([0.0, 1.0, 4.0], device=CPU)  # the slope is 1 before pixel 626, and 3 after it

    def slope(position: float) -> Tensor:
        operands = map(probe.tensor, ([[[[1.0]]]], row, [[[[position, 0.0]]]]))
        found: Tensor = aten.grid_sampler_2d_backward(*operands, 0, 0, False, [True, True])[1]
        return found.cpu()[0, 0, 0, 0].double() / 512.5

    # The first is pixel 625.5, and the second 625.8, which float16 makes 626.
    return probe.is_close(slope(1815 / 8192), 1.0) and probe.is_close(slope(1819 / 8192), 3.0)


def _unround_coordinates(evidence: Evidence) -> None:
    image, grid = evidence.arguments["input"], evidence.arguments["grid"]
    sizes = torch.tensor(image.shape[:-3:-1], dtype=torch.float64)
    extent = sizes - 1 if evidence.arguments.get("align_corners") else sizes
    offset = (sizes - 1 - extent) / 2
    exact = (grid.detach().double() + 1) * extent / 2 + offset
    rounded = exact.half().double() + 1e-9  # so that converting it back leaves it in the same pixel
    moved = ((rounded - offset) * 2 / extent.clamp(min=1) - 1).requires_grad_()
    slopes = evidence.gradient_with({"input": image.detach().double(), "grid": moved}, of="grid")
    name = evidence.gradient(grid)
    crosses = (rounded.floor() != exact.floor()).any(-1, keepdim=True)
    evidence.excuse(name, crosses & ((evidence.actual[name] - slopes).abs() <= 0.01 * slopes.abs().max()))


SIGNATURES["grid-sample-half-coordinates"] = Signature(
    trigger=lambda a: a["input"].dim() == 4 and a["input"].dtype == torch.float16,
    probe=_half_coordinates,
    repair=_unround_coordinates,
    wrong_in={"grid_sampler_2d_backward": ""},
)


# special.zeta


def _underflows(arguments: Arguments) -> bool:
    operands = (torch.as_tensor(arguments[name]).detach().cpu().double() for name in ("input", "other"))
    return bool((torch.special.zeta(*operands).abs() < 1e-38).any())


def _zeta_underflow(probe: Probe) -> bool:
    return probe.is_right(lambda on: torch.special.zeta(on.tensor([2, 1000, 2]), on.tensor([1, 1, 1000]))) and bool(
        torch.special.zeta(probe.tensor([95, 1000]), probe.tensor([7, 7])).cpu().isnan().all()
    )


def _underflow_to_zero(evidence: Evidence) -> None:
    evidence.excuse_everywhere(lambda actual, right: actual.isnan() & (right.abs() < torch.finfo(torch.float32).tiny))


SIGNATURES["zeta-underflow-nan"] = Signature(
    trigger=_underflows,
    probe=_zeta_underflow,
    repair=_underflow_to_zero,
    wrong_in={"special_zeta": ""},
)


# linalg.eig


def _eig_overwrites(probe: Probe) -> bool:
    values = torch.tensor([[2.0, 1, 0], [1, 5, 2], [1, 3, 9]], device=CPU)

    def eigenvalues(x: Tensor) -> Tensor:
        found: Tensor = torch.linalg.eigvals(x) if "eigvals" in probe.op else torch.linalg.eig(x)[0]
        return found.cpu().real.sort().values

    by_rows, by_columns = probe.tensor(values), probe.tensor(values.T.contiguous()).T
    expected = eigenvalues(probe.reference.tensor(values))
    are_right = all(probe.is_close(eigenvalues(x), expected) for x in (by_rows, by_columns))
    return are_right and probe.is_close(by_rows, values) and not probe.is_close(by_columns, values)


SIGNATURES["eig-overwrites-input"] = Signature(
    trigger=lambda a: a["input"].mT.is_contiguous() and not a["input"].is_contiguous(),
    probe=_eig_overwrites,
    repair=lambda evidence: evidence.excuse_writes_into(evidence.arguments["input"]),
    wrong_in={"linalg_eig": "linalg.eig", "linalg_eigvals": "linalg.eigvals", "_linalg_eigvals": "linalg.eigvals"},
)
