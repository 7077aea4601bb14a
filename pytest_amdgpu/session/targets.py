"""--amd-target: chooses this run's ROCm card, or repeats the run for each of several and joins the results.

Each target needs processes of its own, since code reads the card's identity as it is imported.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.rocm_targets import RocmTarget, parse_targets
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.report import console, folder, predictions
from pytest_amdgpu.report.earlier import EarlierReports
from pytest_amdgpu.report.own_files import saved_matrix
from pytest_amdgpu.results.document import Cell, Matrix
from pytest_amdgpu.results.metrics import VERDICTS
from pytest_amdgpu.results.storage import MATRIX_JSON
from pytest_amdgpu.session import option_values

TARGET: pytest.StashKey[RocmTarget] = pytest.StashKey()
RUNS_AGAIN: pytest.StashKey[bool] = pytest.StashKey()
"""Whether another target's run follows this one."""
_ONE_OF_SEVERAL = "PYTEST_AMDGPU_TARGET"
_WORST_FIRST = (1, 2, 3, 4, 5, 0)


@dataclass(frozen=True, eq=False)
class OwnCommand:
    """Given to pytest as a plugin by a command of ours, which has to be repeated in place of pytest."""

    words: Sequence[str]


def prepare(config: pytest.Config) -> bool:
    """Called before the first conftest.py. Says whether this process needs `cuda` mapped; `check` does not."""
    given = config.known_args_namespace.amd_target
    text = ",".join(option_values.from_ini(config, "target")) if given is None else given
    try:
        if given is not None and not given.strip(", \n"):
            raise SetupError("the value is empty. Give a card, or leave the option out.")
        targets = parse_targets(text)
    except SetupError as error:
        raise pytest.UsageError(f"{'ini key amd_target' if given is None else '--amd-target'}: {error}") from None
    chosen = [target for target in targets if target.id == os.environ.get(_ONE_OF_SEVERAL)] or targets
    config.stash[TARGET] = chosen[0]
    if len(chosen) > 1:
        config.pluginmanager.register(_EachTarget(targets), "amdgpu-targets")
    config.stash[RUNS_AGAIN] = chosen[0] != targets[-1]
    # With several targets too, since this process loads the conftest.py files for their options.
    return _own_command(config) is None


def is_one_of_several() -> bool:
    """Whether this process was started to predict for one of several targets."""
    return _ONE_OF_SEVERAL in os.environ


def own_file(path: Path, target: str) -> Path:
    """Names one target's baseline or JUnit file in a run of several, such as amd-baseline.gfx942.json."""
    return path.with_name(f"{path.stem}.{target}{path.suffix}")


def encoded_profile(matrix: Path | None, target: RocmTarget | None) -> str:
    """What the simulated device is to imitate, as JSON. Empty if nothing."""
    if not (matrix or target):
        return ""
    from pytest_amdgpu.prediction.from_matrix import profile_from_file
    from pytest_amdgpu.prediction.rocm.imitation import Subject
    from pytest_amdgpu.prediction.rocm.rules import is_measured_on

    measured = profile_from_file(matrix) if matrix else None
    if measured and target and not is_measured_on(measured, target) and not is_one_of_several():
        raise SetupError(
            f"--amd-profile: {matrix} was measured on {measured.arch or measured.backend}, which says nothing of "
            f"{target.arch}. Name that card with --amd-target, or use --amd-backend=sim."
        )
    return msgspec.json.encode(Subject(target.id, measured) if target else measured).decode()


def _own_command(config: pytest.Config) -> OwnCommand | None:
    return next((x for x in config.invocation_params.plugins or () if isinstance(x, OwnCommand)), None)


class _EachTarget:
    def __init__(self, targets: Sequence[RocmTarget]) -> None:
        self._targets = targets

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        given = option_values.value(config, "report")
        from_ini = given and config.getoption("amd_report") is None
        report = (config.rootpath if from_ini else config.invocation_params.dir) / Path(
            given or "amd-report"
        ).expanduser()
        try:
            release = folder.claim(report)
            try:
                return self._run_all(config, report)
            finally:
                release()
        except SetupError as error:
            raise pytest.UsageError(f"--amd-report: {error}") from None

    def _run_all(self, config: pytest.Config, report: Path) -> int:
        statuses: dict[str, int] = {}
        matrices: list[Matrix] = []
        for number, target in enumerate(self._targets, 1):
            print(f"pytest-amdgpu: run {number} of {len(self._targets)}, for {target.label}", flush=True)
            file = report / target.id / MATRIX_JSON
            before = file.stat().st_mtime_ns if file.exists() else None
            statuses[target.id] = _run(_command(config, target), target)
            if statuses[target.id] == pytest.ExitCode.INTERRUPTED:
                break
            if (matrix := saved_matrix(file)) and file.stat().st_mtime_ns != before:
                matrices.append(matrix)
            elif statuses[target.id] == pytest.ExitCode.USAGE_ERROR and not matrices:
                return pytest.ExitCode.USAGE_ERROR  # the others would only repeat its message
        if matrices:
            joined = _joined(matrices, is_complete=len(matrices) == len(self._targets))
            (earlier := EarlierReports(report)).make_way_for(joined)
            folder.write(joined, report)
            earlier.prune(joined)
            lines = predictions.table_of_targets(joined.cells, shutil.get_terminal_size((120, 24)).columns)
            predicted = {each["target"] for cell in joined.cells for each in cell.metrics.get("targets", ())}
            lines += [f"{x.id} has no prediction; see its run above." for x in self._targets if x.id not in predicted]
            if earlier.moved_to:
                lines.append(f"The last run had results that this one lacks, so it was moved to {earlier.moved_to}")
            console.show(["", "Predicted on a CPU, not measured on AMD hardware:", *lines, f"Report: {report}"])
        return min((x if x in _WORST_FIRST else 3 for x in statuses.values()), key=_WORST_FIRST.index)


def _command(config: pytest.Config, target: RocmTarget) -> list[str]:
    own, junit = _own_command(config), config.getoption("xmlpath", None)
    words = list(own.words if own else config.invocation_params.args)
    if junit:
        option = f"--junitxml={own_file(Path(junit), target.id)}"
        if own:  # its options come before the program's name, and the last one counts
            place = next(place for place, word in enumerate(words) if word.startswith("--junitxml"))
            words.insert(place + (2 if words[place] == "--junitxml" else 1), option)
        else:
            words.append(option)
    return [sys.executable, "-m", "pytest_amdgpu" if own else "pytest", *words]


def _run(command: list[str], target: RocmTarget) -> int:
    with subprocess.Popen(command, env={**os.environ, _ONE_OF_SEVERAL: target.id}) as process:
        while True:
            try:
                return process.wait()
            except KeyboardInterrupt:  # it has had Ctrl-C too, and may be putting files back
                continue


def _joined(matrices: Sequence[Matrix], is_complete: bool) -> Matrix:
    """Each cell is that of its worst target, with the predictions for all of them."""
    versions: dict[str, list[Cell]] = {}
    for cell in (cell for matrix in matrices for cell in matrix.cells):
        versions.setdefault(cell.id, []).append(cell)

    def badness(cell: Cell) -> int:
        order = [*VERDICTS, None]
        return order.index(cell.metrics.get("prediction"))

    cells = []
    for same in versions.values():
        worst, targets = min(same, key=badness), [each for cell in same for each in cell.metrics.get("targets", ())]
        cells.append(replace(worst, metrics={**worst.metrics, "targets": targets}) if targets else worst)
    first, count = matrices[0], len(matrices)
    profile = "; ".join(matrix.environment.profile for matrix in matrices)
    environment = replace(first.environment, device_name=f"Prediction for {count} ROCm targets", profile=profile)
    environment = replace(environment, backend=registry.PREDICTING_ROCM, arch="", memory_bytes=None)
    complete = is_complete and all(matrix.complete for matrix in matrices)
    return replace(first, environment=environment, cells=cells, complete=complete)
