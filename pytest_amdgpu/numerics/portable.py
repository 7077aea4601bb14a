"""Restates a call that can't be repeated by itself, or only on one kind of device, as the call that a program made.

A backward op that takes its forward's saved results becomes that forward op, with its backward pass. One library's
kernel, such as cuDNN's batch norm, becomes the op that chooses among such kernels.
"""

import re

from pytest_amdgpu.numerics.call import UPSTREAM, Argument, Backward, Call, Items, NotRepeatable, Scalar, TensorSpec

_RESTATED = {
    r"_scaled_dot_product_\w+_attention(_for_cpu|_overrideable)?(_backward)?": "scaled_dot_product_attention",
    r"(cudnn|miopen)_batch_norm(_backward)?|batch_norm_backward": "batch_norm",
    r"_fused_rms_norm(_backward)?": "rms_norm",
    r"cudnn_grid_sampler(_backward)?": "grid_sampler",
    r"(native_(batch|layer|group)_norm|_weight_norm_interface|max_pool\dd_with_indices)_backward": r"\1",
    r"(_thnn_fused_(lstm|gru)_cell)_backward(_impl)?": r"\1",
    r"(adaptive_max_pool\dd)_backward": r"\1",
    r"(nll_loss(2d)?|log_sigmoid|multilabel_margin_loss)_backward": r"\1_forward",
}
_NAMES = {
    **dict.fromkeys(("grad", "grad_out", "grad_output", "grad_w", "grad_hy"), UPSTREAM),
    **dict.fromkeys(("train", "update"), "training"),
    "self": "input",
    "attn_bias": "attn_mask",
    "epsilon": "eps",
    "exponential_average_factor": "momentum",
    "saved_v": "v",
    "saved_g": "g",
}
_USUAL: dict[str, Argument] = {
    "eps": Scalar("1e-05"),
    "momentum": Scalar("0.1"),
    "training": Scalar("True"),
    "cudnn_enabled": Scalar("True"),
    "interpolation_mode": 0,
    "padding_mode": 0,
    "align_corners": Scalar("True"),
}
"""For what the restated op lacks. cuDNN's grid sampler serves only this one mode."""
_SAVED = re.compile(r"reserve\w*|workspace|offset2bag|log_alpha|logsumexp|save_\w+|weight_buf|dropout_state")
_HAVE_GRADIENTS = ("input", "weight", "bias", "query", "key", "value", "grid", "v", "g", "input_gates", "hidden_gates")


def common_name(argument: str) -> str:
    """One name for an argument that kindred ops name differently."""
    return _NAMES.get(argument, argument)


def portable(call: Call) -> Call:
    """The call itself, or its restatement. Raises NotRepeatable if it needs saved results that can't be made."""
    namespace, name, overload = call.path
    if namespace != "aten":
        return call
    for pattern, replacement in _RESTATED.items():
        if overload == "default" and (match := re.fullmatch(pattern, name)):
            return _restated(call, f"aten::{match.expand(replacement)}")
    if "backward" in name:
        for argument, value in call.named.items():
            if isinstance(value, TensorSpec) and (_SAVED.fullmatch(argument) or "max_pool" in name):
                raise NotRepeatable(f"{call.name} can't be repeated without what its forward op saved.")
    return call


def _restated(call: Call, name: str) -> Call:
    given = {common_name(argument): value for argument, value in call.named.items()}
    upstream = given.get(UPSTREAM)
    known = _USUAL | _implied(name, given) | given
    schema = Call(name).op._schema.arguments
    args: list[Argument] = []
    for argument in (each for each in schema if not each.kwarg_only):
        if (common := common_name(argument.name)) in known:
            args.append(known[common])
        else:
            default = argument.default_value
            args.append(Scalar(repr(default)) if isinstance(default, bool | float) else default)
    kwargs = sorted((each.name, known[each.name]) for each in schema if each.kwarg_only and each.name in known)
    forward = Call(name, tuple(args), tuple(kwargs), call.settings, call.backward)
    if not isinstance(upstream, TensorSpec):
        return forward
    names = [common_name(operand.name) for operand in forward.operands]
    wanted = [name for name in _HAVE_GRADIENTS if name in names and (name != "weight" or "target" not in names)]
    if isinstance(mask := given.get("output_mask"), Items):
        wanted = [n for n, on in zip(_HAVE_GRADIENTS, mask.items, strict=False) if str(on) == "True" and n in names]
    settings = tuple(setting for setting in call.settings if setting != "inference_mode")
    return Call(name, forward.args, forward.kwargs, settings, Backward(tuple(map(names.index, wanted)), upstream))


def _implied(name: str, given: dict[str, Argument]) -> dict[str, Argument]:
    """The forward op's arguments that follow from those which are given."""
    implied = {"bias": given.get("weight")}
    query, key, indices = given.get("query"), given.get("key"), given.get("indices")
    if isinstance(query, TensorSpec) and isinstance(key, TensorSpec) and query.shape[-3:-2] != key.shape[-3:-2]:
        implied["enable_gqa"] = Scalar("True")
    if isinstance(indices, TensorSpec) and (pooled := re.search(r"pool(\d)d", name)):
        implied["output_size"] = Items(indices.shape[-int(pooled[1]) :])
    if "_cell" in name and isinstance(workspace := given.get("workspace"), TensorSpec):
        # That of an LSTM holds its four gates. That of a GRU holds five blocks, and its gates are three.
        (batch, width), is_gru = workspace.shape, "gru" in name
        hidden, gates = (width // 5, width // 5 * 3) if is_gru else (width // 4, width)
        for names, size in ((("input_gates", "hidden_gates"), gates), (("hx",), hidden)):
            implied |= dict.fromkeys(names, TensorSpec(workspace.dtype, (batch, size), (size, 1)))
        if str(given.get("has_bias")) == "True":
            implied |= dict.fromkeys(("input_bias", "hidden_bias"), TensorSpec(workspace.dtype, (gates,), (1,)))
    return implied
