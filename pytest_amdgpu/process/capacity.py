"""How many workers a machine can hold."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from pytest_amdgpu.backends import kfd
from pytest_amdgpu.backends.displays import may_drive_a_display
from pytest_amdgpu.backends.protocol import DeviceInfo

_HOST_BYTES, _DEVICE_BYTES = 2e9, 1.2e9
"""What each worker of the ops suite took on an H200."""
_MOST_ON_A_GPU = 16
_MOST_ON_A_RADEON = 2
"""Three processes use up its compute queues, and the driver's preemption then hangs (ROCm/amdgpu#227)."""
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""For cgroups v2 and v1: the limit, the usage, and the name in memory.stat of the cache that can be reclaimed."""
_USABLE_SHARE = 0.8
_UNKNOWN_MEMORY = 4e9


@dataclass(frozen=True)
class Host:
    """The cores and the free memory that this machine offers to workers."""

    cores: int
    free_bytes: float

    @classmethod
    def here(cls) -> "Host":
        """Within a container's limits, of which psutil knows nothing."""
        process = psutil.Process()
        cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
        quota = _of_container("cpu.max") or _of_container("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
        return cls(cores, min([psutil.virtual_memory().available, *_free_in_cgroups()]))


def _free_in_cgroups() -> Iterator[int]:
    """The bytes left under each memory limit that applies to this process."""
    for controller, (limit_file, usage_file, cache_name) in _MEMORY_FILES.items():
        for folder in _own_cgroups(controller):
            limit, usage = kfd.read(folder / limit_file), kfd.read(folder / usage_file)
            if limit.isdecimal():
                cache = kfd.parse_properties(kfd.read(folder / "memory.stat")).get(cache_name, 0)
                yield int(limit) - (max(int(usage) - cache, 0) if usage.isdecimal() else 0)


def _own_cgroups(controller: str) -> list[Path]:
    """This process's cgroup and its ancestors. Slurm, systemd and privileged containers set limits below the root."""
    entries = (line.split(":", 2) for line in kfd.read(kfd.ROOT / "proc/self/cgroup").splitlines())
    own = PurePosixPath(next((entry[2] for entry in entries if controller in entry[1].split(",")), "").lstrip("/"))
    return [kfd.ROOT / "sys/fs/cgroup" / controller / path for path in (own, *own.parents)]


def _of_container(*files: str) -> list[int]:
    """No limit is written as "max" or -1."""
    words = (word for name in files for word in kfd.read(kfd.ROOT / "sys/fs/cgroup" / name).split())
    return [int(word) for word in words if word.isdecimal()]


def workers_that_fit(host: Host, gpus: Sequence[DeviceInfo], free_device_bytes: int | None) -> tuple[int, str]:
    """Returns how many workers the host and its identical GPUs can hold, and what sets that number."""
    gpu = gpus[0]
    host_bytes = _HOST_BYTES + (_DEVICE_BYTES if gpu.integrated else 0)
    limits = {"the host's cores": host.cores, "the host's memory": int(host.free_bytes // host_bytes)}
    if not gpu.software:
        free = (gpu.memory_bytes or _UNKNOWN_MEMORY) if free_device_bytes is None else free_device_bytes
        limits["the GPU's memory"] = len(gpus) * max(int(free * _USABLE_SHARE // _DEVICE_BYTES), 1)
        limits[f"a limit of {_MOST_ON_A_GPU} on a GPU"] = len(gpus) * _MOST_ON_A_GPU
    if gpu.is_rocm_radeon:
        limits["a Radeon's few hardware queues"] = len(gpus) * _MOST_ON_A_RADEON
    # Several workers could each freeze the desktop before any of them has reported the first hang.
    if any(map(may_drive_a_display, gpus)):
        limits["care for a GPU that may drive a display"] = len(gpus)
    reason = min(limits, key=limits.__getitem__)
    return max(limits[reason], 1), reason
