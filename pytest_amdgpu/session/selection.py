"""Which of the collected tests this run takes, and what that means for the baseline's entries."""

import dataclasses
import hashlib

import msgspec
import pytest

from pytest_amdgpu.base.text import encodable
from pytest_amdgpu.results.suites import MODELS, SUITES, suite_of
from pytest_amdgpu.results.usefulness import rank
from pytest_amdgpu.session.marking import wants_device
from pytest_amdgpu.session.node_ids import is_curated, key_of, plain_id, runs_alone
from pytest_amdgpu.session.run import Run
from pytest_amdgpu.suites.ops.depth import FAMILIES
from pytest_amdgpu.suites.protocol import recipes_of

PLAN_KEY = "amd_plan"


class Plan(msgspec.Struct):
    """What collection has decided: which tests are to run, and which baseline entries have no test."""

    digest: str = ""
    """Of the tests of all shards together."""
    device_tests: list[str] = []
    """The user's own, in this shard."""
    stale: list[str] = []
    """Entries of the baseline whose cells no longer exist."""
    skipped_whole: dict[str, str] = {}
    """Tests in the baseline whose file was skipped, each with the reason."""
    is_cut_short: bool = False
    """This is a shard, and some of its tests were left out after they had been dealt."""


class Selection:
    """The plugin that narrows the collected tests to this run's, and makes the plan."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._collected: set[str] = set()
        self._skipped: dict[str, str] = {}
        self._dealt = 0
        self.plan = Plan()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.add(item.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self._skipped[report.nodeid] = encodable(report.longrepr[2].removeprefix("Skipped: "))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        if again := self._run.inputs.rerun:
            _keep_only({item for item in items if key_of(item.nodeid).id in again.cells}, items, config)
        node_ids = sorted(plain_id(item.nodeid) for item in items)
        self.plan.digest = hashlib.sha256(repr(node_ids).encode()).hexdigest()[:16]
        number, count = self._run.settings.shard or (1, 1)
        # What failed is already a part. Dealt out again, some of it would run in no shard.
        last_failed = config.cache.get("cache/lastfailed", {}) if config.getoption("lf", False) else {}
        is_rerun = any(item.nodeid in last_failed for item in items)
        self.plan.is_cut_short = bool(self._run.settings.shard and is_rerun)
        if count > 1 and not is_rerun:
            # Dealt out in turn, so that neighbours, which take about as long, go to different shards.
            deck = sorted(items, key=lambda item: (not is_curated(item.nodeid), not wants_device(item), item.nodeid))
            _keep_only(set(deck[number - 1 :: count]), items, config)
        self._dealt = len(items)
        if self._run.settings.suites:
            items.sort(key=_run_order)
        self._review_baseline(config, is_first_shard=number == 1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Other plugins, such as --lf's, may have deselected more."""
        self.plan.device_tests = [encodable(item.nodeid) for item in session.items if wants_device(item)]
        self.plan.is_cut_short |= bool(self._run.settings.shard) and len(session.items) < self._dealt

    def _review_baseline(self, config: pytest.Config, is_first_shard: bool) -> None:
        entries = self._run.inputs.gate.entries
        everything = dataclasses.replace(
            self._run.settings.choices, depth="full", families=FAMILIES, max_batch=True, models=(), calls=None
        )
        suites = {cell_id.partition("/")[0] for cell_id in entries}
        curated = {key.id for suite in suites & set(SUITES) for key in recipes_of(suite, everything)}
        narrowed = any("::" in argument for argument in config.args) or config.getoption("lf", False)
        files = set() if narrowed else {node_id.partition("::")[0] for node_id in self._collected}
        for cell_id in entries.keys() - curated:
            node_id = cell_id.removeprefix(f"{MODELS}/").rsplit("/", 2)[0]
            file = node_id.partition("::")[0]
            is_of_a_named_model = ":" in cell_id and not suite_of(cell_id).is_users
            if node_id in self._collected or is_of_a_named_model:
                continue
            if key_of(node_id).id != cell_id or not (config.rootpath / file).exists():
                self.plan.stale.append(cell_id)
            elif reason := next((why for top, why in self._skipped.items() if _is_within(node_id, top)), ""):
                if is_first_shard:  # also under -k and -m, since what they would have chosen can't be known
                    self.plan.skipped_whole[node_id] = reason
            elif file in files:
                self.plan.stale.append(cell_id)
        self.plan.stale.sort()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[PLAN_KEY] = msgspec.json.encode(self.plan).decode()
        elif session.config.getoption("collectonly") and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR


def _run_order(item: pytest.Item) -> tuple[object, ...]:
    """The user's own tests keep their order, and come first."""
    key = key_of(item.nodeid)
    traits = key.traits
    return (traits.searches, traits.measures_speed, runs_alone(key), *rank(key)) if is_curated(item.nodeid) else ()


def _keep_only(kept: set[pytest.Item], items: list[pytest.Item], config: pytest.Config) -> None:
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def _is_within(node_id: str, collector: str) -> bool:
    return node_id.startswith((f"{collector}::", f"{collector}/"))
