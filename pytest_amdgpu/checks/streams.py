"""When a GPU's tensors may be read: not while a graph is captured, and not before a copy to the host has arrived."""

import torch


def is_capturing(device: torch.device) -> bool:
    """A copy to the host is illegal then, and would break the capture."""
    ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return bool(ask and ask())


def wait_for(device: torch.device) -> None:
    """Waits for the current stream. A blocking copy does that on every backend."""
    if device.type not in ("cpu", "meta"):
        torch.empty(1, dtype=torch.float32, device=device).cpu()
