"""Findings about variables that do nothing, or do harm quietly."""

from collections.abc import Iterator

from pytest_amdgpu.doctor import shell
from pytest_amdgpu.doctor.facts import Facts
from pytest_amdgpu.doctor.findings import Finding, with_commands
from pytest_amdgpu.doctor.tables import VARIABLES
from pytest_amdgpu.doctor.visibility import settings, unset

_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first that is set wins
_TF32 = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"


def invented(facts: Facts) -> Iterator[Finding]:
    if names := [name for name in VARIABLES.invented if name in facts.variables]:
        message = f"No DirectML package reads {' or '.join(names)}, whatever tutorials say."
        yield Finding(
            "invented-setting", "warning", message, unset(facts, f"Remove {'them' if names[1:] else 'it'}:", *names)
        )
    value = facts.variables.get("DML_VISIBLE_DEVICES", "")
    if value and not value.endswith(",") and "torch-directml" in facts.packages:
        message = f"torch-directml drops the last item of DML_VISIBLE_DEVICES={value}."
        fix = unset(facts, "Choose with `torch_directml.device(index)`, and remove it:", "DML_VISIBLE_DEVICES")
        if value.replace(",", "").isdecimal():
            command = shell.set_variable(facts.system, "DML_VISIBLE_DEVICES", f"{value},")
            fix = with_commands("End it with a comma:", command)
        yield Finding("dml-visible-devices", "warning", message, fix)


def leftovers(facts: Facts) -> Iterator[Finding]:
    """Those that ROCm ignores, such as CUDA_HOME, are left alone."""
    if not facts.is_rocm:
        return
    variables = facts.variables
    allocator = [name for name in _ALLOCATOR if name in variables]
    if allocator[:1] == [_ALLOCATOR[0]]:
        fix = unset(facts, "Remove it:", allocator[0])
        if len({variables[name] for name in allocator}) > 1:
            message = f"{settings(facts, allocator[0])} wins over {settings(facts, *allocator[1:])}, on ROCm too."
            yield Finding("leftover-cuda-variable", "warning", message, fix)
        elif "expandable_segments:True" in variables[allocator[0]].replace(" ", ""):
            message = f"{settings(facts, allocator[0])} applies to ROCm too, where it has caused a hang."
            yield Finding("leftover-cuda-variable", "warning", message, fix)
    if variables.get(_TF32) == "1" and any(gpu.target.startswith(("gfx94", "gfx95")) for gpu in facts.amd_gpus):
        message = (
            f"{_TF32}=1 turns TF32 on here too, and this card truncates where NVIDIA's round, so errors are larger."
        )
        yield Finding("leftover-cuda-variable", "warning", message, unset(facts, "Remove it:", _TF32))
    if names := [name for name in ("HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL") if variables.get(name, "0") != "0"]:
        message = f"{settings(facts, *names)} makes the host wait for every kernel, which is meant for debugging."
        yield Finding("debug-variable", "info", message, unset(facts, "Before you measure speed:", *names))
