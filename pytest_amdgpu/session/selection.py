"""Which of the collected tests this run takes, and what that means for the baseline's entries."""

import dataclasses
import hashlib

import msgspec
import pytest

from pytest_amdgpu.ops.depth import FAMILIES
from pytest_amdgpu.session.cells import MODELS, is_curated, key_of
from pytest_amdgpu.session.device_requests import wants_device
from pytest_amdgpu.session.run import Run
from pytest_amdgpu.suites.protocol import recipes_of
from pytest_amdgpu.suites.table import SUITES

PLAN_KEY = "amd_plan"


class Plan(msgspec.Struct):
    digest: str = ""
    """Of the tests of all shards together."""
    device_tests: list[str] = []
    """The user's own, in this shard."""
    stale: list[str] = []
    """Entries of the baseline whose cells no longer exist."""
    skipped_whole: dict[str, str] = {}
    """Tests in the baseline whose file was skipped, each with the reason."""


class Selection:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._collected: set[str] = set()
        self._skipped: dict[str, str] = {}
        self.plan = Plan()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.add(item.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self._skipped[report.nodeid] = report.longrepr[2].removeprefix("Skipped: ")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        self.plan.digest = hashlib.sha256(repr(sorted(item.nodeid for item in items)).encode()).hexdigest()[:16]
        number, count = self._run.settings.shard or (1, 1)
        if count > 1:
            # Dealt out in turn, so that neighbours, which take about as long, go to different shards.
            deck = sorted(items, key=lambda item: (not is_curated(item.nodeid), not wants_device(item), item.nodeid))
            hand = set(deck[number - 1 :: count])
            config.hook.pytest_deselected(items=[item for item in items if item not in hand])
            items[:] = [item for item in items if item in hand]
        self.plan.device_tests = [item.nodeid for item in items if wants_device(item)]
        self._review_baseline(config, is_first_shard=number == 1)

    def _review_baseline(self, config: pytest.Config, is_first_shard: bool) -> None:
        entries = self._run.inputs.gate.entries
        everything = dataclasses.replace(self._run.settings.choices, families=FAMILIES, max_batch=True)
        suites = {cell_id.partition("/")[0] for cell_id in entries}
        curated = {key.id for suite in suites & set(SUITES) for key in recipes_of(suite, everything)}
        narrowed = any("::" in argument for argument in config.args) or config.getoption("lf", False)
        files = set() if narrowed else {node_id.partition("::")[0] for node_id in self._collected}
        filtered = narrowed or config.getoption("keyword") or config.getoption("markexpr")
        for cell_id in entries.keys() - curated:
            node_id = cell_id.removeprefix(f"{MODELS}/").rsplit("/", 2)[0]
            file = node_id.partition("::")[0]
            if key_of(node_id).id != cell_id or not (config.rootpath / file).exists():
                self.plan.stale.append(cell_id)
            elif reason := next((why for top, why in self._skipped.items() if _is_within(node_id, top)), ""):
                if is_first_shard and not filtered:
                    self.plan.skipped_whole[node_id] = reason
            elif file in files and node_id not in self._collected:
                self.plan.stale.append(cell_id)
        self.plan.stale.sort()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[PLAN_KEY] = msgspec.json.encode(self.plan).decode()
        elif session.config.getoption("collectonly") and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR


def _is_within(node_id: str, collector: str) -> bool:
    return node_id.startswith((f"{collector}::", f"{collector}/"))
