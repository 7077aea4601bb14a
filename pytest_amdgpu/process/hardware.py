"""The devices of one run, each looked for at most once."""

from collections.abc import Sequence

import msgspec

from pytest_amdgpu.backends.registry import AMD_BACKENDS, AUTO
from pytest_amdgpu.base.advice import hint
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.device import Detection, Device
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.process.shared_answers import SharedAnswers
from pytest_amdgpu.process.worker import DEFAULT_TIMEOUT


class Hardware:
    """Finds a run's devices on first use, and remembers each one, or why it is missing."""

    def __init__(
        self,
        wanted: Open | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        preload: Sequence[str] = (),
        shared: SharedAnswers | None = None,
    ) -> None:
        self._wanted = wanted or Open(AUTO, None, any_vendor=False)
        self._timeout = timeout
        self._preload = preload
        self._shared = shared or SharedAnswers(None)
        self._found: dict[str, Device | str] = {}

    def find(self, backend: str) -> Device:
        """Raises SetupError, which says what was looked for and what was found, if there is no such device."""
        if backend not in self._found:
            self._found[backend] = self._first_amd_device() if backend == AUTO else self._look_for(backend)
        found = self._found[backend]
        if isinstance(found, str):
            raise SetupError(found)
        return found

    def adopt(self, detection: Detection) -> Device:
        device = Device.adopt(detection, self._timeout, self._preload)
        device.shared = self._shared
        device.supervisor.device_lock = self._shared.device_lock(
            f"{device.backend} device {detection.opened.info.index}"
        )
        self._found[device.backend] = device
        if self._wanted.backend == AUTO:
            self._found.setdefault(AUTO, device)
        return device

    @property
    def resets(self) -> int:
        """How often this process's workers have reset or hung a GPU."""
        devices = {found for found in self._found.values() if isinstance(found, Device)}
        return sum(device.supervisor.resets for device in devices)

    def close(self) -> None:
        for found in self._found.values():
            if isinstance(found, Device):
                found.close()

    def _first_amd_device(self) -> Device | str:
        reasons, others = [], []
        for backend in AMD_BACKENDS:
            try:
                device = self.find(backend)
            except SetupError as error:
                reasons.append(f"\n  {backend}: {error}")
                continue
            if device.detection.opened.info.is_amd:
                return device
            device.close()
            others.append(device)
        return others[0] if others else f"no backend has a usable AMD GPU.{''.join(reasons)}"

    def _look_for(self, backend: str) -> Device | str:
        request = msgspec.structs.replace(self._wanted, backend=backend)
        with self._shared.answer(f"{backend} {request.slot}") as answer:
            if answer.known:
                known: Detection | str = msgspec.json.decode(answer.known, type=Detection | str)
                return known if isinstance(known, str) else Device.adopt(known, self._timeout, self._preload)
            try:
                device = Device.detect(request, self._timeout, self._preload)
            except SetupError as error:
                reason = _with_hint(str(error))
                answer.known = msgspec.json.encode(reason)
                return reason
            answer.known = msgspec.json.encode(device.detection)
            return device


def _with_hint(reason: str) -> str:
    known = hint(reason)
    return f"{reason} {known}" if known else reason
