"""Times one `amd` method and the plain work that it checks, in a process of their own: `METHOD MODEL [SIDE]`."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import train
from pytest_amdgpu import Amd, open_amd

Work = Callable[[], object]
_STEPS = 10


def _norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def _plain(amd: Amd, method: str, name: str) -> Work:
    if method == "check_op":
        return partial(_norm, *(tensor.to(amd.device) for tensor in _sample(name)))
    if method not in ("assert_matches_cpu", "assert_fp16_safe"):
        return train.make_step(name, amd.device)
    model, batch, _ = train.build(name)
    model, batch = model.to(amd.device), batch.to(amd.device)

    def both_passes() -> None:
        model.zero_grad()
        model(batch).square().mean().backward()

    return both_passes if method == "assert_matches_cpu" else torch.no_grad()(partial(model, batch))


def _sample(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = (6, 40) if name == "small" else (512, 1024)
    return torch.randn(rows, width), torch.rand(width)


def _checked(amd: Amd, method: str, name: str, steps: list[None]) -> Work:
    """The method's call. `steps` gets an item for each training step that it takes."""
    if method == "check_op":
        return partial(amd.check_op, _norm, [_sample(name)])
    if method in ("assert_matches_cpu", "assert_fp16_safe"):
        model, batch, _ = train.build(name)
        options = {"backward": True} if method == "assert_matches_cpu" else {}
        return partial(getattr(amd, method), lambda: model, batch, **options)
    plain_step = train.make_step(name, amd.device)
    plain_step()

    def step() -> None:
        plain_step()
        steps.append(None)

    def watched() -> None:
        with amd.no_cpu_fallback():
            for _ in range(_STEPS):
                step()

    def synchronized() -> None:
        for _ in range(_STEPS):
            step()
            amd.synchronize()

    return {"no_cpu_fallback": watched, "synchronize": synchronized}.get(method) or partial(getattr(amd, method), step)


def _timed(work: Work) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def main(method: str, name: str, side: str = "") -> None:
    """Prints each side's wall and CPU seconds, and how many times the method repeats the plain work."""
    amd, steps = open_amd("sim"), list[None]()
    figures: dict[str, object] = {}
    if side != "plain":
        if method in ("assert_matches_cpu", "assert_fp16_safe", "no_cpu_fallback"):
            _checked(amd, method, "small", [])()  # The first call imports parts of torch.
        figures["checked"] = _timed(_checked(amd, method, name, steps))
    if side != "checked":
        plain = _plain(amd, method, name)
        figures["plain"] = sorted(_timed(plain) for _ in range(5))[2]
    print("figures", json.dumps({**figures, "repeats": len(steps) or 1}))


if __name__ == "__main__":
    main(*sys.argv[1:])
