"""What the main pytest process tells those that run tests, which may be on hosts that share no disk with it."""

from pathlib import Path

import msgspec

from pytest_amdgpu.backends.registry import AUTO
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.device import Detection
from pytest_amdgpu.results.baseline import Baseline
from pytest_amdgpu.results.coverage import Coverage
from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.gate import Gate, Speeds
from pytest_amdgpu.results.storage import read_matrix
from pytest_amdgpu.session.baselines import added_coverage
from pytest_amdgpu.session.rerun import Rerun
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.session.targets import encoded_profile
from pytest_amdgpu.workarounds.rules import BUILT_IN, Workarounds, read_workarounds

RUN_INPUTS_KEY = "amd_run_inputs"


class RunInputs(msgspec.Struct):
    """What a worker needs from the main process: the gate, the profile, the workarounds and the device."""

    gate: Gate = Gate()
    profile: str = ""
    """What the simulated device is to imitate, as JSON."""
    workarounds: Workarounds | None = None
    resumed: dict[str, Cell] = {}
    detection: Detection | None = None
    """None on another host, which has to look for itself."""
    slot: int = 0
    """Which of several identical GPUs to use."""
    remote: bool = False
    rerun: Rerun | None = None
    seconds_spent: float = 0
    """Of the budget, before this process started."""
    times_alone: bool = False
    """Though it is one of xdist's workers, it gets timed cells only once the others have ended."""


def read_run_inputs(settings: Settings, baseline: Baseline) -> RunInputs:
    """Loads and validates the files that a run's options name."""
    speeds = Speeds.of(read_matrix(settings.throughput_baseline)) if settings.throughput_baseline else None
    if speeds and not speeds.rounds:
        raise SetupError(
            f"--amd-throughput-baseline: {settings.throughput_baseline} has no timings. Give the matrix.json of a run "
            "with the throughput suite or amd.benchmark."
        )
    name = settings.baseline.name if settings.baseline else ""
    newer = added_coverage() - baseline.knows if name else Coverage()
    inputs = RunInputs(Gate(name, baseline.cells, settings.update_baseline, speeds, settings.strict, newer))
    inputs.profile = encoded_profile(settings.profile, settings.target)
    if file := settings.workarounds:
        inputs.workarounds = Workarounds() if file == Path(BUILT_IN) else read_workarounds(file)
        if settings.backend != AUTO:
            inputs.workarounds.require_backend(settings.backend or "", file)
    return inputs
