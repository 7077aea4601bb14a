"""Gives each of the user's tests its prediction, with all of its blockers."""

import contextlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_amdgpu.api.record import CheckFailed
from pytest_amdgpu.backends.rocm_targets import RocmTarget
from pytest_amdgpu.base.errors import SetupError, ToolLimit
from pytest_amdgpu.prediction.ledger import STATUS_OF, Ledger, keeping, open_ledgers
from pytest_amdgpu.prediction.stand_in import offer_torch_directml
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure
from pytest_amdgpu.session.run import Run


class Predictions:
    """The plugin that keeps a ledger for each test, fixture and module while a prediction runs."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._ledger = Ledger()
        self._later_error: BaseException | None = None
        """What ended the test after it had passed a blocker."""
        self._of_fixture: dict[str, Ledger] = {}
        self._of_module: dict[Path, Ledger] = {}
        run.config.add_cleanup(open_ledgers.clear)

    @property
    def _target(self) -> RocmTarget | None:
        """None for `check`, whose program keeps a ledger in its own processes."""
        return None if self._run.own_summary else self._run.settings.target

    def _new_ledger(self) -> Ledger:
        if not self._target:
            return Ledger()
        from pytest_amdgpu.prediction.rocm.ledger import RocmLedger  # it imports torch

        return RocmLedger(target=self._target)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """On a ROCm target, a module that can't be imported there becomes one test, which has the prediction."""
        if not self._target or not isinstance(collector, pytest.Module):
            return (yield)
        with keeping(self._new_ledger()) as ledger:
            report = yield
        self._of_module[collector.path] = ledger
        caught = report.failed and vars(report)["call"].excinfo
        if not caught or not (ledger.explain(caught.value) or ledger.stopped_by_blocker(caught.value)):
            return report
        self._of_module[collector.path] = self._new_ledger()
        error = (caught.value.__cause__ if isinstance(caught.value, collector.CollectError) else None) or caught.value

        def fail_as_its_import_did() -> None:
            self._ledger.take_over(ledger if ledger.raised else Ledger(used_device=True))
            raise error

        item = _StandIn.from_parent(collector, name="import", work=fail_as_its_import_did)
        return pytest.CollectReport(collector.nodeid, "passed", None, [item])

    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        """What stands against the project's requirements on a ROCm target is one more test."""
        if not self._target or self._run.settings.suites:
            return
        (project := self._new_ledger()).read_project(self._run.config.rootpath)

        def judge_requirements() -> None:
            self._ledger = open_ledgers[-1] = project
            project.used_device = True

        if project.counts or project.remarks(stopped=False):
            name = "requirements"
            items.insert(0, _Requirements.from_parent(session, name=name, nodeid=name, work=judge_requirements))

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Session):
            with contextlib.suppress(SetupError):  # on another host; its first report says so
                if "directml" in self._run.device().names:
                    offer_torch_directml(lambda: self._run.open_or_skip(None).device)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
        """A fixture with a wider scope runs once, but what it meets holds for every test that shares it."""
        with keeping(self._new_ledger()) as self._of_fixture[fixturedef.argname]:
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._ledger, self._later_error = self._new_ledger(), None
        self._ledger.take_over(self._of_module.get(item.path, Ledger()))
        open_ledgers[:] = [self._ledger]
        try:
            return (yield)
        finally:
            for name in self._of_fixture.keys() & set(getattr(item, "fixturenames", ())):
                self._ledger.take_over(self._of_fixture[name])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """The test runs once, past its blockers, and then fails as the first of them would have made it."""
        __tracebackhide__ = True
        ledger = self._ledger
        ledger.carrying_on = not _is_expected_failure(item)
        try:
            yield
        except (Exception, SystemExit, pytest.fail.Exception, pytest.skip.Exception) as error:
            if ledger.first_error is None and isinstance(error, Exception) and (found := ledger.explain(error)):
                ledger.used_device = True
                if found.effect == "unknown" and not isinstance(error, ToolLimit):
                    raise ToolLimit(ledger.describe(found)) from error
            if ledger.first_error is None or isinstance(error, pytest.exit.Exception):
                raise
            self._later_error = error
        finally:
            ledger.carrying_on = False
        ledger = self._ledger
        if ledger.first_error:
            item.add_report_section("call", "blockers", "\n".join(map(ledger.describe, ledger.blockers(stopped=False))))
            raise ledger.first_error
        if blockers := self._ledger.blockers(stopped=False):
            lines = [*map(self._ledger.describe, blockers), "The real device raises no exception that could be caught."]
            outcome = failure(Cause.PREDICTED, "\n".join(lines), STATUS_OF[blockers[0].effect], blockers[0].text)
            self._run.test.record.add("prediction", outcome, predicted=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        with keeping(Ledger(never_raises=True)):  # pytest prints the tensors in a traceback
            return (yield)

    @property
    def used_device(self) -> bool:
        return self._ledger.used_device

    def outcome(self, call: pytest.CallInfo[None], finished: bool) -> Outcome:
        error = call.excinfo.value if call.excinfo else None
        if error and error is self._ledger.first_error:
            error = self._later_error
            finished = error is None or isinstance(error, CheckFailed)
        return self._ledger.outcome(self._ledger.stopped_by_blocker(error), finished)


class _StandIn(pytest.Item):
    """A test that stands for something which is none, such as the project's requirements."""

    def __init__(self, *, work: Callable[[], None], **node: Any) -> None:
        super().__init__(**node)
        self._work = work

    def runtest(self) -> None:
        self._work()

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class _Requirements(_StandIn):
    """Unlike a failed import, it has no code of the user's to show."""

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> str:
        return str(excinfo.value)


def _is_expected_failure(item: pytest.Item) -> bool:
    """unittest has to see the exception itself, since it gives its verdict before we could raise it."""
    marked = (getattr(item, "obj", None), getattr(item, "cls", None))
    return any(getattr(owner, "__unittest_expecting_failure__", False) for owner in marked)
