"""The least time that a call could take on a device, and the time beyond which it is slow. It imports no torch."""

import msgspec

from pytest_amdgpu.suites.kernels.sizing import Work


class Speed(msgspec.Struct, frozen=True):
    """The operations and the bytes that a device was measured to get through in a second."""

    float32_flops: float
    flops: float
    """In the dtype that was asked for."""
    bytes: float

    def floor(self, work: Work) -> float:
        return max(work.flops / max(self.flops, self.float32_flops), work.bytes_moved / self.bytes)
