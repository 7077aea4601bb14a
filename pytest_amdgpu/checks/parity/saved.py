"""Lets a backward op be judged from its forward's inputs, whatever the backend saved in between."""

import hashlib
import math
import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.numerics.host_call import HostCall, Unchecked
from pytest_amdgpu.numerics.references.attention import BACKWARD_OF

aten = torch.ops.aten
NO_FORWARD = "its forward was not checked, or too long before"
_MOST_BYTES = 1 << 29
_BYTES_PER_ENTRY = 512


@dataclass(frozen=True)
class _Link:
    """How a backward op that lacks some of its forward's inputs finds them."""

    backward: str
    inputs: tuple[str, ...]
    """The arguments that both ops have."""
    results: dict[str, int]
    """The backward's arguments that are results of the forward."""
    lacking: tuple[str, ...]


_CELL = ("input_gates", "hidden_gates", "input_bias", "hidden_bias")
_LINKS = {
    "native_layer_norm": _Link("native_layer_norm_backward", ("input",), {"rstd": 2}, ("eps",)),
    "native_group_norm": _Link("native_group_norm_backward", ("input",), {"rstd": 2}, ("eps",)),
    "_fused_rms_norm": _Link("_fused_rms_norm_backward", ("input",), {"rstd": 1}, ("eps",)),
    "_thnn_fused_lstm_cell": _Link("_thnn_fused_lstm_cell_backward_impl", ("cx",), {"cy": 1, "workspace": 2}, _CELL),
    "_thnn_fused_gru_cell": _Link("_thnn_fused_gru_cell_backward", (), {"workspace": 1}, (*_CELL, "hx")),
    "_embedding_bag": _Link("_embedding_bag_dense_backward", ("indices",), {"bag_size": 2}, ("offsets",)),
    **{forward: _Link(backward, ("query",), {"out": 0}, ("kept",)) for forward, backward in BACKWARD_OF.items()},
}
_LINKS_BY_BACKWARD = {link.backward: link for link in _LINKS.values()}


class ForwardInputs:
    """Copies on the CPU, found by the values that link the two ops.

    Values outlive recomputation, offloading and a change of thread, as the identities of tensors and nodes don't.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, dict[str, Any]] = OrderedDict()
        self._bytes = 0
        self._epsilons: dict[str, set[float | None]] = {}
        """Those of each normalisation. With only one, a backward op needs no forward of its own."""

    def keep(self, call: HostCall, returned: Sequence[Any]) -> None:
        link = _LINKS.get(call.op._opname)
        if link is None or ("kept" in link.lacking and "kept" not in call.remembered):
            return
        key = _fingerprint(link, [*(call[name] for name in link.inputs), *(returned[i] for i in link.results.values())])
        entry = {name: call[name] for name in link.lacking}
        if "eps" in entry:
            self._epsilons.setdefault(link.backward, set()).add(entry["eps"])
        # Other threads may be here too. A lock could be copied, held, into a forked child.
        earlier = self._entries.pop(key, None)
        growth = _size(entry) - (_size(earlier) if earlier else 0)
        self._entries[key] = entry
        self._bytes += growth
        while self._bytes > _MOST_BYTES and len(self._entries) > 1:
            freed = _size(self._entries.popitem(last=False)[1])
            self._bytes -= freed

    def recall(self, call: HostCall) -> None:
        link = _LINKS_BY_BACKWARD.get(call.op._opname)
        if link is None or ("kept" in link.lacking and not call["dropout_p"]):
            return
        entry = self._entries.get(_fingerprint(link, [call[name] for name in (*link.inputs, *link.results)]))
        if entry is None and len(epsilons := list(self._epsilons.get(link.backward, ()))) == 1:
            entry = {"eps": epsilons[0]}
        if entry is None:
            raise Unchecked(NO_FORWARD)
        call.remembered.update(entry)

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0


def _size(entry: dict[str, Any]) -> int:
    return _BYTES_PER_ENTRY + sum(tensor.nbytes for tensor in tensors_in(entry))


def _fingerprint(link: _Link, values: list[Any]) -> bytes:
    digest = hashlib.blake2b(link.backward.encode())
    for tensor in tensors_in(values):
        if tensor.numel():
            digest.update(tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
    return digest.digest()


_SAVED_BY: dict[str, tuple[str, dict[str, int]]] = {
    "native_batch_norm_backward": ("native_batch_norm", {"save_mean": 1, "save_invstd": 2}),
    "batch_norm_backward": ("native_batch_norm", {"save_mean": 1, "save_var": 2}),
    "native_layer_norm_backward": ("native_layer_norm", {"mean": 1, "rstd": 2}),
    "native_group_norm_backward": ("native_group_norm", {"mean": 1, "rstd": 2}),
    "nll_loss_backward": ("nll_loss_forward", {"total_weight": 1}),
    "nll_loss2d_backward": ("nll_loss2d_forward", {"total_weight": 1}),
    "log_sigmoid_backward": ("log_sigmoid_forward", {"buffer": 1}),
    "multilabel_margin_loss_backward": ("multilabel_margin_loss_forward", {"is_target": 1}),
    "_ctc_loss_backward": ("_ctc_loss", {"neg_log_likelihood": 0, "log_alpha": 1}),
    "_weight_norm_interface_backward": ("_weight_norm_interface", {"saved_norms": 1}),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        "_scaled_dot_product_flash_attention_for_cpu",
        {"out": 0, "logsumexp": 1},
    ),
}
_BACKWARDS_NAMES = {"training": ("train", "update"), "v": ("saved_v",), "g": ("saved_g",)}


def run_on_cpu(call: HostCall) -> Any:
    """The CPU's own kernel. A backward op gets what the CPU's own forward saves."""
    if pooling := re.search(r"max_pool(\d)d.*backward", call.op._opname):
        places, indices = math.prod(call["self"].shape[-int(pooling[1]) :]), call["indices"]
        if ((indices < 0) | (indices >= places)).any():  # the CPU would write out of bounds
            raise Unchecked("its indices are out of range")
        return call.run(indices=indices)
    if call.op.namespace != "aten" or call.op._opname not in _SAVED_BY:
        return call.run()
    name, saved = _SAVED_BY[call.op._opname]
    forward = getattr(aten, name)
    schema = getattr(forward, "Tensor" if call.op._overloadname == "Tensor" else "default")._schema
    given = {a.name: call.first(a.name, *_BACKWARDS_NAMES.get(a.name, ())) for a in schema.arguments}
    if "momentum" in given:
        given["momentum"] = 0.0
    keywords = {a.name: given.pop(a.name) for a in schema.arguments if a.kwarg_only}
    results = forward(*given.values(), **keywords)
    return call.run(**{argument: results[position] for argument, position in saved.items()})
