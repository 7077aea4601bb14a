"""Gives each of the user's tests its prediction, with all of its blockers."""

import contextlib
import io
import unittest
from collections.abc import Generator

import pytest

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.matrix.causes import Cause
from pytest_amdgpu.matrix.outcomes import Outcome, failure
from pytest_amdgpu.prediction.ledger import STATUS_OF, Ledger, keeping, open_ledgers
from pytest_amdgpu.prediction.stand_in import offer_torch_directml
from pytest_amdgpu.session.run import Run


class Predictions:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._ledger = Ledger()
        self._of_fixture: dict[str, Ledger] = {}
        run.config.add_cleanup(open_ledgers.clear)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Session):
            with contextlib.suppress(SetupError):  # on another host; its first report says so
                if "directml" in self._run.device().names:
                    offer_torch_directml(lambda: self._run.open_or_skip(None).device)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
        """A fixture with a wider scope runs once, but what it meets holds for every test that shares it."""
        with keeping(Ledger()) as self._of_fixture[fixturedef.argname]:
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._ledger = Ledger()
        open_ledgers[:] = [self._ledger]
        try:
            return (yield)
        finally:
            for name in self._of_fixture.keys() & set(getattr(item, "fixturenames", ())):
                self._ledger.take_over(self._of_fixture[name])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield
        if blockers := self._ledger.blockers(stopped=False):
            lines = [*map(self._ledger.describe, blockers), "The real device raises no exception that could be caught."]
            outcome = failure(Cause.PREDICTED, "\n".join(lines), STATUS_OF[blockers[0].effect], blockers[0].text)
            self._run.test.record.add("prediction", outcome, predicted=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        with keeping(Ledger(carrying_on=True)):  # pytest prints the tensors in a traceback
            return (yield)

    @property
    def used_device(self) -> bool:
        return self._ledger.used_device

    def outcome(self, item: pytest.Item, call: pytest.CallInfo[None], finished: bool) -> Outcome:
        stopped = self._ledger.stopped_by_blocker(call.excinfo.value if call.excinfo else None)
        if stopped and call.when == "call":
            with keeping(self._ledger):
                self._ledger.list_the_rest(lambda: self._run_again(item))
        return self._ledger.outcome(stopped, finished)

    def _run_again(self, item: pytest.Item) -> None:
        case = getattr(item, "instance", None)
        with (
            self._run.test.off_the_record(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.suppress(pytest.fail.Exception, pytest.skip.Exception),
        ):
            case.debug() if isinstance(case, unittest.TestCase) else item.runtest()
