"""A real run: `cuda` is mapped and the workarounds are on, with no checks. It serves `exec` and `apply_workarounds`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.protocol import AMD
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.hardware import Hardware
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.process.worker import DEFAULT_TIMEOUT
from pytest_amdgpu.program import exec_entry, runtime_variables
from pytest_amdgpu.program.exec_child import Plan, attach, is_attached
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.results.summary import CAVEATS
from pytest_amdgpu.workarounds import directml, wording
from pytest_amdgpu.workarounds.rules import BUILT_IN, DEFAULT_FILE, Workarounds, read_workarounds


def variables_for(plan: Plan) -> dict[str, str]:
    """Those with which a child process follows the plan."""
    chosen = runtime_variables.putting_first(plan.info.index) if plan.device.startswith("cuda") else {}
    modules = registry.create(plan.backend).modules
    return {**chosen, **exec_entry.variables_for(msgspec.json.encode(plan).decode(), modules)}


def file_to_apply(given: str | os.PathLike[str] | None) -> Path | None:
    """Chooses the workarounds file: the given one, or else the current folder's. None means only the built-in ones."""
    if given is None:
        return Path(DEFAULT_FILE) if os.path.lexists(DEFAULT_FILE) else None
    return None if given == BUILT_IN else Path(given).expanduser()


@contextlib.contextmanager
def device_for(
    workarounds: Workarounds,
    file: Path | None,
    wanted: Open,
    timeout: float = DEFAULT_TIMEOUT,
) -> Iterator[Device]:
    """Finds the device, in a worker. If `wanted` names no backend, it is the one that the file was made for."""
    # A MODULE:DEVICE name would have a file import a module.
    is_files = not wanted.backend and workarounds.backend and ":" not in workarounds.backend
    try:
        backend = registry.backend_name(workarounds.backend if is_files else wanted.backend or registry.AUTO)
        any_vendor = wanted.any_vendor or bool(is_files and workarounds.vendor != AMD)
        hardware = Hardware(msgspec.structs.replace(wanted, backend=backend, any_vendor=any_vendor), timeout)
        device = hardware.find(backend)
    except SetupError as error:
        if not is_files:
            raise
        raise SetupError(f"{file} was made for the backend {workarounds.backend!r:.60}, but {error}") from None
    with contextlib.closing(hardware):
        workarounds.require_backend(device.backend, file or "")
        if device.detection.opened.info.evidence == "predicted":
            raise SetupError(f"{backend} only predicts, and workarounds need the device itself. Select its backend.")
        yield device


def make_plan(file: Path | None, wanted: Open) -> Plan:
    """Finds the device, and says once what will be changed."""
    workarounds = read_workarounds(file) if file else Workarounds()
    with device_for(workarounds, file, wanted) as device:
        opened = device.detection.opened
        is_covered = directml.is_covered(device.backend, opened.info)
        is_native = opened.device.startswith("cuda")
        has_bfloat16 = not (is_covered or is_native) and device.dtype_outcome("bfloat16").status == "pass"
    lines = [
        f"{'Running on' if is_native else '`cuda` means'} {opened.info.name} ({device.backend}).",
        "This is not AMD hardware." * (opened.info.evidence in CAVEATS),
        directml.NOTICE * is_covered,
        *(f"From {file}: {line}" for line in wording.in_short(workarounds.rules)),
        "No workarounds apply." * (not is_covered and not workarounds.rules),
        workarounds.staleness(device.detection.environment(), file or ""),
    ]
    print("\n".join(f"pytest-amdgpu: {for_terminal(line)}" for line in lines if line), file=sys.stderr, flush=True)
    return Plan(device.backend, opened.info, opened.device, has_bfloat16, str(file.absolute()) if file else "")


def apply_workarounds(
    file: str | os.PathLike[str] | None = None,
    *,
    backend: str | None = None,
    device: int | None = None,
    any_vendor: bool = False,
) -> None:
    """Does what `pytest-amdgpu exec` does, for this process and for those that it starts from now on.

    `cuda` comes to mean the selected device, and the built-in workarounds and those of `file` apply. By default `file`
    is the current folder's amd-workarounds.json, if there is one. Call it before the first use of the GPU. A second
    call does nothing, and neither does one under `exec`, `check` or `fix`, whose own options decide.

    Raises SetupError if the file is bad, or if there is no such device.
    """
    import torch  # noqa: F401 (under the commands, this attaches them)

    if is_attached() or "pytest_amdgpu.program.child" in sys.modules:
        return
    plan = make_plan(file_to_apply(file), Open(backend or "", device, any_vendor))
    os.environ.update(variables_for(plan))
    attach(os.environ[exec_entry.PLAN])
