"""Which of a backend's devices to use."""

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.base.errors import NoDevice, SetupError


def choose_device(devices: list[DeviceInfo], index: int | None, require_amd: bool) -> DeviceInfo:
    """The device asked for; by default AMD's, discrete before integrated, in the backend's own order."""
    if not devices:
        raise NoDevice("the backend lists no device", "Check that the GPU's driver is installed.")
    candidates = [device for device in devices if index in (None, device.index)]
    if not candidates:
        raise SetupError(f"there is no device {index}. Found {_listing(devices)}. Give one of these to --amd-device.")
    best = min(candidates, key=lambda device: (not device.is_amd, device.software, device.integrated))
    if require_amd and not best.is_amd:
        where = "" if index is None else f" at index {index}"
        raise SetupError(
            f"looked for an AMD GPU{where} and found {_listing(devices)}. "
            "To use another vendor's or a software device, add --amd-any-vendor."
        )
    return best


def _listing(devices: list[DeviceInfo]) -> str:
    return "; ".join(
        f"{device.index}: {device.name} ({'software' if device.software else device.vendor or 'unknown vendor'})"
        for device in devices
    )


def identical_devices(devices: list[DeviceInfo], chosen: DeviceInfo) -> list[DeviceInfo]:
    """The chosen one first. Other models would make one matrix of two environments."""

    def model(device: DeviceInfo) -> tuple[object, ...]:
        return device.name, device.vendor, device.arch, device.driver, round((device.memory_bytes or 0) / 2**30)

    return [chosen, *(device for device in devices if device is not chosen and model(device) == model(chosen))]
