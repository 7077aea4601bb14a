"""The markers' names and help."""

_CONDITIONS = "backend=None, arch=None, dtype=None, min_memory_gb=None, torch=None"

MARKERS = {
    "amd_directml": ": skip unless an AMD GPU is usable through torch-directml.",
    "amd_rocm": ": skip unless an AMD GPU is usable through ROCm.",
    "amd_opencl": ": skip unless an AMD GPU is usable through pytorch_ocl.",
    "amd_requires": f"({_CONDITIONS}): skip unless there is a device that meets every condition.",
    "amd_skip": f"({_CONDITIONS}, reason=''): skip if the device meets every condition.",
    "amd_xfail": f"({_CONDITIONS}, reason='', strict=True, raises=None, run=True): expect a failure if the device "
    "meets every condition.",
    "amd_no_cpu_fallback": "(allow=()): fail if an op that is not allowed runs on the CPU instead of the device.",
    "amd_isolate": ": run in a second process, so that a crash or a hang costs only this test.",
}
