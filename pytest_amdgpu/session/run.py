"""The plugin's state for one run: its settings, its device, the cells that it plans and the test that is running."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import pytest
from msgspec.structs import replace

from pytest_amdgpu.api.record import Record
from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.dtypes import TESTED
from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.hardware import Hardware
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.process.shared_answers import SharedAnswers
from pytest_amdgpu.process.worker import DEFAULT_TIMEOUT
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.results.baseline import Baseline
from pytest_amdgpu.results.document import CellKey, Matrix
from pytest_amdgpu.results.suites import SUITES
from pytest_amdgpu.session.baselines import BaselineFile
from pytest_amdgpu.session.rerun import plan_rerun
from pytest_amdgpu.session.resets import ResetLog
from pytest_amdgpu.session.run_inputs import RUN_INPUTS_KEY, RunInputs, read_run_inputs
from pytest_amdgpu.session.settings import Settings, read_settings
from pytest_amdgpu.suites.protocol import Recipe, recipes_of
from pytest_amdgpu.suites.workloads.table import WORKLOADS


class RunningTest:
    item: pytest.Item

    def __init__(self) -> None:
        self.record = Record()
        self.is_judged = False
        """Whether its cell is made from its record. That of a suite, or of a resumed test, comes from elsewhere."""
        self.has_failed = False
        """In any phase or subtest so far."""
        self.is_in_call = False

    def begin(self, item: pytest.Item, is_judged: bool, allowed_fallbacks: list[str]) -> None:
        self.item, self.is_judged, self.has_failed = item, is_judged, False
        self.record = Record(allowed_fallbacks)


def plan_cells(suites: Iterable[str], settings: Settings, only: Collection[str] | None = None) -> dict[CellKey, Recipe]:
    recipes = {key: recipe for suite in suites for key, recipe in recipes_of(suite, settings.choices).items()}
    keys = list(recipes)
    if settings.names:
        known = list(dict.fromkeys(key.name for key in keys))
        wanted = {name for pattern in settings.names for name in _matching(pattern, known)}
        keys = [key for key in keys if key.name in wanted]
    # Unless --amd-dtypes is given, a recorded call is replayed in whatever dtype it has.
    chosen = {key: recipes[key] for key in keys if key.dtype in settings.dtypes or settings.dtypes == TESTED}
    if not chosen:
        raise SetupError(
            f"--amd-dtypes: the chosen tests do not exist in {', '.join(settings.dtypes)}. "
            f"They do in {', '.join(dict.fromkeys(key.dtype for key in keys))}."
        )
    if only is None:
        return chosen
    if not (again := {key: recipe for key, recipe in chosen.items() if key.id in only}):
        raise SetupError(
            "--amd-rerun: no such test is among those that the suites, ops and dtypes choose. Check its id."
        )
    return again


def _matching(pattern: str, known: list[str]) -> list[str]:
    """The names that a glob matches. A plain name that is no cell's, or is a workload's, stands for its variants."""
    if pattern in known and pattern not in WORKLOADS:  # hundreds may be given
        return [pattern]
    for candidate in (pattern, f"{pattern}.*", pattern.removeprefix("torch."), f"*:{pattern}"):
        if names := [name for name in known if fnmatchcase(name, candidate)]:
            return names + [name for name in known if pattern in WORKLOADS and name.startswith(f"{pattern}.")]
    raise SetupError(f"--amd-ops: {unknown_name('op', pattern, known)} List them with --collect-only -q.")


if TYPE_CHECKING:
    import torch

    from pytest_amdgpu.api.amd import Amd
    from pytest_amdgpu.api.record import Record
    from pytest_amdgpu.session.payload import Sighted
    from pytest_amdgpu.suites.protocol import Recipe

ISOLATED_PLUGIN = "amdgpu-isolated"
_NOTHING_RAN = (
    "no test ran on the device. Tests count if they get it from a fixture such as amd or amd_device, put a tensor "
    "on it, and are not skipped. For tests that say `cuda`, add --amd-as-cuda; for the curated suites, --amd-suite=all."
)
_NO_CUDA_TEST_RAN = "no test put a tensor on `cuda`. -rs says why any were skipped; some suites need an option for it."


@contextmanager
def as_usage_error(prefix: str = "") -> Iterator[None]:
    """Turns a SetupError within the block into pytest's usage error, which prints no traceback."""
    try:
        yield
    except SetupError as error:
        raise pytest.UsageError(for_terminal(f"{prefix}{error}")) from None


class Run:
    """What the hooks and fixtures of one pytest process share."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self._began = config, time.monotonic()
        isolated = config.pluginmanager.get_plugin(ISOLATED_PLUGIN)
        self.is_isolated = isolated is not None
        self.worker_input: dict[str, Any] | None = getattr(isolated or config, "workerinput", None)
        self.baseline, self.inputs = Baseline(), RunInputs()
        self.earlier: Matrix | None = None
        """The report that --amd-rerun updates."""
        with as_usage_error():
            settings = read_settings(config)
            if told := (self.worker_input or {}).get(RUN_INPUTS_KEY):
                self.inputs = msgspec.json.decode(told, type=RunInputs)
            elif settings.rerun:
                self.inputs.rerun, self.earlier = plan_rerun(settings, config)
            rerun = self.inputs.rerun
            self.settings = settings = rerun.applied_to(settings) if rerun else settings
            if settings.suites:
                self.planned  # noqa: B018 (a bad name is refused before any work)
            if settings.backend and not told:
                self.baseline = BaselineFile(settings, config).load()
                self.inputs = replace(read_run_inputs(settings, self.baseline), rerun=rerun)
        inputs = self.inputs
        shared = SharedAnswers(None if inputs.remote else (self.worker_input or {}).get("testrunuid"))
        self.resets = ResetLog(shared, lambda: self.inputs.resumed.values())
        workarounds = inputs.workarounds.encoded() if inputs.workarounds else ""
        self.hardware = Hardware(
            Open(
                settings.backend or "", settings.device, settings.any_vendor, inputs.slot, inputs.profile, workarounds
            ),
            settings.timeout or DEFAULT_TIMEOUT,
            [module for suite in settings.suites for module in SUITES[suite].preloads],
            shared,
        )
        self.test = RunningTest()
        self.device_used: Sighted | None = None
        """Set if a checked program chose another device, or other settings, than were probed."""
        self.own_summary: Callable[[Matrix], list[str]] | None = None
        """For a command that words its results itself."""
        self.nothing_ran = _NO_CUDA_TEST_RAN if settings.as_cuda else _NOTHING_RAN
        self._opened: dict[str, Backend] = {}
        config.add_cleanup(self.hardware.close)
        if inputs.detection:
            self.hardware.adopt(inputs.detection)

    @cached_property
    def planned(self) -> dict[CellKey, Recipe]:
        # Without --amd-suite, suite files can still be named on the command line.
        rerun = self.inputs.rerun
        return plan_cells(self.settings.suites or SUITES, self.settings, rerun.cells if rerun else None)

    def seconds_spent(self) -> float:
        return self.inputs.seconds_spent + time.monotonic() - self._began

    def seconds_left(self) -> float:
        """Of --amd-budget. One in an ini file does not hold for --amd-rerun."""
        return math.inf if self.inputs.rerun else self.settings.budget - self.seconds_spent()

    def device(self, backend: str | None = None) -> Device:
        """The device of a backend; by default the selected one. Raises SetupError if it is not to be had."""
        selected = self.settings.backend
        if selected is None:
            return self.hardware.find(backend or registry.AUTO)
        device = self.hardware.find(selected)
        if self.inputs.workarounds:
            self.inputs.workarounds.require_backend(device.backend, self.settings.workarounds or "")
        if backend and backend not in device.names:
            raise SetupError(f"--amd-backend selects {device.backend}.")
        return device

    def device_or_skip(self, backend: str | None) -> Device:
        try:
            return self.device(backend)
        except SetupError as error:
            reason = f"needs {backend or 'an AMD GPU'}: {error}"
        raise pytest.skip.Exception(for_terminal(reason), allow_module_level=True, _use_item_location=True)

    def release_workers(self) -> None:
        """Gives the workers' memory back before the user's own tests need it. They restart on demand."""
        if not self.settings.suites:
            self.hardware.close()

    def open_or_skip(self, backend: str | None) -> Backend:
        """Opens in this process a device that a worker has shown to be usable."""
        device = self.device_or_skip(backend)
        self.release_workers()
        if device.backend not in self._opened:
            self._check_one_extension(device)
            self._opened[device.backend] = device.open_here()
        return self._opened[device.backend]

    def adapter_on(self, device: torch.device) -> Backend | None:
        return next((adapter for adapter in self._opened.values() if adapter.device == device), None)

    @property
    def has_opened_a_device(self) -> bool:
        return bool(self._opened)

    def adapter_in_use(self) -> Backend:
        """The one that can best read a test's errors."""
        return next(iter(self._opened.values()), None) or registry.create("cpu")

    @property
    def selected_backend(self) -> str | None:
        return self.settings.backend

    def record(self) -> Record:
        return self.test.record

    def amd(self, backend: str | None, benchmark_fixture: Callable[[], Any] = lambda: None) -> Amd:
        adapter, device = self.open_or_skip(backend), self.device(backend)
        from pytest_amdgpu.api.amd import Amd
        from pytest_amdgpu.api.info import Info

        return Amd(adapter, lambda: Info.of(device), self.record, benchmark_fixture)

    def _check_one_extension(self, device: Device) -> None:
        built_in = ("cuda", "cpu")
        rivals = [name for name, adapter in self._opened.items() if adapter.device.type not in built_in]
        if rivals and not device.detection.opened.device.startswith(built_in):
            pytest.skip(
                f"needs {device.backend}, but {rivals[0]} is open and torch takes one such backend in a process. "
                f"Run these tests with --amd-backend={device.backend}."
            )
