"""The messages between the doctor and a probing child."""

# ruff: noqa: RUF012 (msgspec copies the defaults)

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.doctor.facts import Build, Gpu, HipGpu, Step
from pytest_amdgpu.process.protocol import Message


class Proceed(Message):
    """Lets the announced step begin, once the output of the earlier ones has been cleared from the log."""


class Report(Message, omit_defaults=True):
    """One piece of news from a probing child: a step that starts or ends, or something that it has learnt."""

    starting: str = ""
    """Announced first, so that a death is charged to this step."""
    finished: Step | None = None
    build: Build | None = None
    devices: list[DeviceInfo] = []
    chosen: int | None = None
    cudnn: dict[str, str] = {}
    adapters: list[Gpu] = []
    hip_gpus: list[HipGpu] = []
    done: bool = False
