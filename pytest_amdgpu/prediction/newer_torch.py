"""What torch 2.4.1, to which DirectML is pinned, runs where a newer torch runs something else."""

import torch

OLDER_NAMES = {
    "aten::_safe_softmax": "aten::_softmax.out",
    # Optimizers have since been rewritten to use these.
    "aten::_foreach_lerp_.ScalarList": "aten::lerp.Scalar_out",
    "aten::_foreach_clone": "aten::copy_",
    "aten::_foreach_rsqrt": "aten::rsqrt.out",
    "aten::_foreach_rsqrt_": "aten::rsqrt.out",
}


def _cosine_similarity(x1: torch.Tensor, x2: torch.Tensor, dim: int = 1, eps: float = 1e-8) -> torch.Tensor:
    """A newer torch clamps with a tensor, for which DirectML has no kernel."""
    dtype, units = torch.result_type(x1, x2), []
    for x in torch.broadcast_tensors(x1.to(dtype), x2.to(dtype)):
        length = torch.linalg.vector_norm(x, 2, dim, keepdim=True).clone()
        with torch.no_grad():
            length.clamp_min_(eps)
        units.append(x / length)
    return torch.sum(units[0] * units[1], dim)


OLDER_COMPOSITES = {"cosine_similarity": _cosine_similarity}
