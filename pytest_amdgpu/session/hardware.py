"""The devices of one run, each looked for at most once."""

from collections.abc import Sequence

import msgspec

from pytest_amdgpu.backends.registry import AMD_BACKENDS, AUTO
from pytest_amdgpu.errors import SetupError
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.session.sharing import SharedAnswers
from pytest_amdgpu.worker.device import Detection, Device
from pytest_amdgpu.worker.messages import Open


class Hardware:
    def __init__(self, settings: Settings, preload: Sequence[str], shared: SharedAnswers) -> None:
        self._settings = settings
        self._preload = preload
        self._shared = shared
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
        device = Device.adopt(detection, self._settings.timeout, self._preload)
        self._found[device.backend] = device
        if self._settings.backend == AUTO:
            self._found[AUTO] = device
        return device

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
        with self._shared.answer(backend) as answer:
            if answer.known:
                known: Detection | str = msgspec.json.decode(answer.known, type=Detection | str)
                return known if isinstance(known, str) else self.adopt(known)
            request = Open(backend, self._settings.device, self._settings.any_vendor)
            try:
                device = Device.detect(request, self._settings.timeout, self._preload)
            except SetupError as error:
                answer.known = msgspec.json.encode(str(error))
                return str(error)
            answer.known = msgspec.json.encode(device.detection)
            return device
