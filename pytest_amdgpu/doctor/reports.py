"""What a probing child tells its parent. Each report is a marked line among whatever the drivers print."""

import msgspec

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.doctor.facts import Build, Gpu, HipCard, Step

MARK = b"pytest-amdgpu report: "


class Report(msgspec.Struct, omit_defaults=True):
    starting: str = ""
    """Announced first, so that a death is charged to this step."""
    finished: Step | None = None
    build: Build | None = None
    devices: list[DeviceInfo] = []
    chosen: int | None = None
    cudnn: dict[str, str] = {}
    adapters: list[Gpu] = []
    hip_cards: list[HipCard] = []
    done: bool = False
