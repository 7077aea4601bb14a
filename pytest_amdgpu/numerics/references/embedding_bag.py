"""EmbeddingBag's backward. Backends save different notes for it, and older CPUs get `scale_grad_by_freq` wrong."""

import torch
from torch import Tensor

from pytest_amdgpu.numerics.host_call import HostCall, Reference, Unchecked

_SUM, _MEAN, _MAX = range(3)


def members(call: HostCall, bags: int) -> tuple[Tensor, Tensor]:
    """The bag of each index, and whether it counts."""
    indices = call["indices"].long()
    bag = torch.bucketize(torch.arange(len(indices)), call["offsets"].long(), right=True) - 1
    return bag.clamp(max=bags - 1), (bag < bags) & (indices != call["padding_idx"])


def _weight_gradient(call: HostCall) -> list[Tensor]:
    if call.first("sparse"):
        raise Unchecked("its result is sparse")
    grad, indices = call["grad"], call["indices"].long()
    bag, counts = members(call, len(grad))
    sizes = torch.bincount(bag[counts], minlength=len(grad))
    total = grad.new_zeros(call["num_weights"], grad.shape[1])
    if call["mode"] == _MAX:  # the forward's check has shown that these indices point at the maxima
        return [total.scatter_add(0, call["maximum_indices"][: len(grad)][sizes > 0].long(), grad[sizes > 0])]
    factors = torch.ones_like(bag, dtype=grad.dtype)
    if call["per_sample_weights"] is not None:
        factors = factors * call["per_sample_weights"]
    if call["mode"] == _MEAN:
        factors = factors / sizes[bag]
    if call["scale_grad_by_freq"]:
        factors = factors / torch.bincount(indices)[indices]
    return [total.index_add(0, indices[counts], (grad[bag] * factors.unsqueeze(1))[counts])]


def _sample_weights_gradient(call: HostCall) -> list[Tensor]:
    bag, counts = members(call, len(call["grad"]))
    return [(call["grad"][bag] * call["weight"][call["indices"].long()]).sum(1) * counts]


REFERENCES: dict[str, Reference] = {
    "_embedding_bag_backward": _weight_gradient,
    "_embedding_bag_dense_backward": _weight_gradient,
    "_embedding_bag_per_sample_weights_backward": _sample_weights_gradient,
}
