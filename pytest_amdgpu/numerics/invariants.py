"""Where correct results may differ, the quantities that may not. The ops suite and the check of each op share them.

Each function runs on the CPU, on the results `out` of one device, the first input `x` and the named arguments.
Scripts carry their source, so they need nothing but torch.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Tensors = list[torch.Tensor]
Quantities = dict[str, torch.Tensor]
Arguments = dict[str, Any]


def _wide(tensors: Tensors) -> Tensors:
    return [tensor.to(torch.complex128 if tensor.is_complex() else torch.float64) for tensor in tensors]


def no_values(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    return {}


def kept_values(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    return {"the values that were there before": out[0].reshape(-1)[: x.numel()]}


def linalg_svd(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    """Returns the singular values, and products that don't depend on the vectors' signs."""
    u, s, vh = _wide(out)
    k = s.shape[-1]
    product = u[..., :k] * s.unsqueeze(-2) @ vh[..., :k, :]
    # Detached, since torch gives the vectors beyond the first k no gradient.
    return {"S": s, "U S Vh": product, "Uh U": (u.mH @ u).detach(), "Vh V": (vh @ vh.mH).detach()}


def svd(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    return linalg_svd([out[0], out[1], out[2].mH], x, arguments)


def eigh(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    """Returns the eigenvalues, and products that don't depend on the eigenvectors' signs."""
    values, v = _wide(out)
    return {"the eigenvalues": values, "V L Vh": v * values.unsqueeze(-2) @ v.mH, "Vh V": v.mH @ v}


def eig(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    values, *vectors = _wide(out)
    found = {"the sorted real parts": values.real.sort()[0], "the sorted imaginary parts": values.imag.sort()[0]}
    for v in vectors:
        found["V L inv(V)"] = (v * values.unsqueeze(-2) @ v.inverse()).real
    return found


def qr(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    q, r = _wide(out)
    return {"|R|": r.abs(), "Q R": q @ r, "Qh Q": q.mH @ q} if q.dim() > 1 else {"|R|": r.abs()}


def geqrf(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    packed, tau = _wide(out)
    k = tau.shape[-1]
    return qr([torch.linalg.householder_product(packed[..., :k], tau), packed[..., :k, :].triu()], x, arguments)


def lu(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    p, lower, upper = _wide(out)
    product = p @ lower @ upper if p.dim() > 1 else lower @ upper
    return {"P L U": product, "L's diagonal and above": lower.triu(), "below U's diagonal": upper.tril(-1)}


def lu_factor(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    found = lu(list(torch.lu_unpack(_wide(out)[0], out[1])), x, arguments)
    return {**found, "info": out[2]} if len(out) > 2 else found


def _along(indices: torch.Tensor, x: torch.Tensor, dim: int) -> torch.Tensor:
    if x.dim() == 0:
        return x.reshape(1)[indices]
    return x.gather(dim, indices if indices.dim() == x.dim() else indices.unsqueeze(dim)).reshape(indices.shape)


def selection(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    """Of equal values, any one's index will do."""
    if len(out) == 1:
        return {"the values": out[0]}
    return {"the values": out[0], "the values at the indices": _along(out[1], x, arguments.get("dim", -1))}


def ordering(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    """Returns what a sort or a top-k has to get right, however it breaks ties."""
    dim, indices = arguments.get("dim", -1), out[-1]
    found = {"the values at the indices": _along(indices, x, dim), **({"the values": out[0]} if len(out) > 1 else {})}
    if not arguments.get("sorted", True):
        found = {name: values.sort(dim)[0] for name, values in found.items()}
    if arguments.get("stable"):
        found["the indices"] = indices
    if indices.dim() and indices.numel():
        found["the number of repeated indices"] = (indices.sort(dim)[0].diff(dim=dim) == 0).sum()
    return found


def mode(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    """Of values that are equally common, any will do."""
    dim, values = arguments.get("dim", -1), out[0]
    count = (x == (values if values.dim() == x.dim() else values.unsqueeze(dim))).sum(dim)
    return {"how often the value occurs": count, "whether it is at its index": _along(out[1], x, dim) == values}


def pooled_maximum(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    """Returns max pooling's values and those that its indices point at, which ties don't change."""
    if len(out) == 1 or x.numel() == 0:
        return {"the values": out[0]}
    planes = x.dim() - arguments["spatial_dims"]
    return {"the values": out[0], "the values at the indices": x.flatten(planes).gather(-1, out[1].flatten(planes))}


def scaling(out: Tensors, x: torch.Tensor, arguments: Arguments) -> Quantities:
    """Dropout's factors take two values, which shows a wrong scale far better than the outputs do."""
    usable = x.isfinite() & (x.abs() > 0.01)
    return {"output / input": (out[0].double() / x)[usable]}


def gradient_by_value(grad: torch.Tensor, out: Tensors, x: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
    """Which of several equal inputs receives the gradient is not fixed, but their total is."""
    values, group = x.double().unique(return_inverse=True)
    return torch.zeros_like(values).index_add(0, group.reshape(-1), grad.double().reshape(-1))


def gradient_total(grad: torch.Tensor, out: Tensors, x: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
    return grad.double().reshape(-1).sort()[0]


def gradient_scaling(grad: torch.Tensor, out: Tensors, x: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
    """One everywhere, if backward uses the same factors as forward did."""
    usable = x.isfinite() & (x.abs() > 0.01)
    forward = out[0].double() / x
    return (1 + (grad.double() / upstream - forward) / forward.abs().clamp(min=1))[usable]


@dataclass(frozen=True)
class Invariants:
    """Says how to reduce an op's outputs and gradient to what all correct results share."""

    outputs: Callable[[Tensors, torch.Tensor, Arguments], Quantities] | None = None
    gradient: Callable[[torch.Tensor, Tensors, torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    """Applies to the first input's gradient."""
    differentiate: bool = False
    """The outputs are not unique, so backward starts from the quantities instead."""


_FORMS = {
    r"(new_)?empty\w*": Invariants(no_values),
    r"resize_\w*": Invariants(kept_values),
    r"linalg\.svd": Invariants(linalg_svd, differentiate=True),
    r"svd|(svd|pca)_lowrank": Invariants(svd, differentiate=True),
    r"linalg\.eigh": Invariants(eigh, differentiate=True),
    r"linalg\.eig(vals)?": Invariants(eig, differentiate=True),
    r"(linalg\.)?qr": Invariants(qr, differentiate=True),
    r"geqrf": Invariants(geqrf),
    r"linalg\.lu": Invariants(lu, differentiate=True),
    r"lu|linalg\.lu_factor\w*": Invariants(lu_factor, differentiate=True),
    r"(arg)?sort|topk": Invariants(ordering, gradient_by_value),
    r"kthvalue|(nan)?median|cum(max|min)": Invariants(selection, gradient_by_value),
    r"msort|(nan)?quantile|masked\.median": Invariants(gradient=gradient_by_value),
    r"mode": Invariants(mode, gradient_total),
    r"(adaptive_|fractional_)?max_pool\dd": Invariants(pooled_maximum, gradient_by_value),
    r"dropout(\dd)?|native_dropout|rrelu": Invariants(scaling, gradient_scaling),
}


def of_op(name: str) -> Invariants:
    """Looks up the invariants of an op of the ops suite, whatever its variant."""
    forms = (form for op, form in _FORMS.items() if re.fullmatch(rf"(nn\.functional\.)?({op})(\.[\w-]+)?", name))
    return next(forms, Invariants())
