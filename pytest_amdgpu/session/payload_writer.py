"""Puts each test's result on its report."""

from collections.abc import Generator

import msgspec
import pytest

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.results.privacy import without_paths
from pytest_amdgpu.session.gating import disarm
from pytest_amdgpu.session.node_ids import is_curated, key_of, mask_parameters
from pytest_amdgpu.session.payload import Payload, Sighted, detach, junit_properties, put_on
from pytest_amdgpu.session.run import Run
from pytest_amdgpu.session.user_tests import UserTests


class PayloadWriter:
    def __init__(self, run: Run, user_tests: UserTests) -> None:
        self._run, self._user_tests = run, user_tests
        self._has_to_introduce = run.inputs.remote

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        yield
        if not metafunc.module.__name__.startswith("pytest_amdgpu."):  # the suites' ids are our own
            mask_parameters(metafunc)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._user_tests.judge(item, call, report)
        payload = detach(item)
        if payload is None and report.failed and report.when != "teardown" and is_curated(item.nodeid):
            reason = call.excinfo.exconly() if call.excinfo else ""
            detail = f"pytest stopped this cell before it had a result. {without_paths(reason)}"
            payload = Payload(key_of(item.nodeid).cell("not_run", detail=detail))
        if self._has_to_introduce:
            self._has_to_introduce = False
            payload = msgspec.structs.replace(payload or Payload(), remote_device=self._own_device())
        if payload:
            put_on(report, payload)
        if payload and payload.cell:
            others = [pair for pair in item.user_properties if pair[0] not in dict(junit_properties(payload.cell))]
            item.user_properties[:] = [*others, *junit_properties(payload.cell)]
        elif any(name == "amd_cell" for name, _ in item.user_properties):
            disarm(report)  # the report of the teardown repeats what the test printed
        return report

    def _own_device(self) -> Sighted | str:
        try:
            detection = self._run.device().detection
        except SetupError as error:
            return str(error)
        return Sighted(detection.environment(), detection.opened.info.evidence)
