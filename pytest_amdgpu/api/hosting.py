"""How the plain functions find the pytest run that they are called in. An idle run imports this too."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch

    from pytest_amdgpu.api.amd import Amd
    from pytest_amdgpu.api.record import Record
    from pytest_amdgpu.backends.protocol import Backend
    from pytest_amdgpu.process.device import Device


class Host(Protocol):
    @property
    def selected_backend(self) -> str | None: ...

    def device(self, backend: str | None = None) -> Device: ...

    def adapter_on(self, device: torch.device) -> Backend | None: ...

    def record(self) -> Record: ...

    def amd(self, backend: str | None) -> Amd: ...


hosts: list[Callable[[], Host]] = []
"""One for each pytest run in this process, the innermost last."""
