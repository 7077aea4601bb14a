"""What the main pytest process tells those that run tests, which may be on hosts that share no disk with it."""

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.matrix.baseline import Baseline, read_baseline
from pytest_amdgpu.matrix.document import Cell
from pytest_amdgpu.matrix.gate import Gate, Speeds
from pytest_amdgpu.matrix.storage import read_matrix
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.worker.device import Detection

RUN_INPUTS_KEY = "amd_run_inputs"


class RunInputs(msgspec.Struct):
    gate: Gate = Gate()
    profile: str = ""
    """What the simulated device is to imitate, as JSON."""
    resumed: dict[str, Cell] = {}
    detection: Detection | None = None
    """None on another host, which has to look for itself."""
    slot: int = 0
    """Which of several identical GPUs to use."""
    remote: bool = False


def load_baseline(settings: Settings) -> Baseline:
    if settings.baseline is None or (settings.update_baseline and not settings.baseline.exists()):
        return Baseline()
    if not settings.baseline.exists():
        raise SetupError(
            f"--amd-baseline: there is no {settings.baseline}. Check the path, or make it with --amd-update-baseline."
        )
    return read_baseline(settings.baseline)


def read_run_inputs(settings: Settings, baseline: Baseline) -> RunInputs:
    speeds = Speeds.of(read_matrix(settings.throughput_baseline)) if settings.throughput_baseline else None
    if speeds and not speeds.rounds:
        raise SetupError(
            f"--amd-throughput-baseline: {settings.throughput_baseline} has no timings. Give the matrix.json of a run "
            "with the throughput suite or amd.benchmark."
        )
    name = settings.baseline.name if settings.baseline else ""
    inputs = RunInputs(Gate(name, baseline.cells, settings.update_baseline, speeds, settings.strict))
    if settings.profile:
        from pytest_amdgpu.prediction.from_matrix import profile_from_file

        inputs.profile = msgspec.json.encode(profile_from_file(settings.profile)).decode()
    return inputs
