"""The second pytest process of an isolated run: collects the same tests, then runs those that it is asked to."""

import json
import os
import sys
from collections.abc import Generator
from typing import NoReturn

import pytest
from _pytest.skipping import xfailed_key

from pytest_amdgpu.process import lifetime
from pytest_amdgpu.process import messages as m
from pytest_amdgpu.process.protocol import Channel
from pytest_amdgpu.session.run import ISOLATED_PLUGIN

# The first process writes the reports, and owns the temporary folder, which pytest would empty.
_SWITCHED_OFF = ("xmlpath", "htmlpath", "report_log", "basetemp", "usepdb", "trace", "numprocesses", "distload")


class _Servant:
    def __init__(self, channel: Channel[m.Request], worker_input: dict[str, str]) -> None:
        self.__name__ = ISOLATED_PLUGIN
        self.workerinput = worker_input
        self._channel = channel
        self._items: dict[str, pytest.Item] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        # pytest's capture of file descriptors would take a driver's last words to the grave.
        early_config.known_args_namespace.capture = "sys"
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(dict.fromkeys(_SWITCHED_OFF), dist="no", tx=[], maxfail=0)
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[item.nodeid] = item

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        expectation = item.stash.get(xfailed_key, None)
        if report.when == "setup" and expectation and expectation.raises is None:  # a death is such a failure too
            vars(report)["amd_xfail_reason"] = expectation.reason
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        text = json.dumps(data, default=str, ensure_ascii=False).encode(errors="replace")
        self._channel.send(m.Reported(report.nodeid, json.loads(text)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> NoReturn:
        self._channel.send(m.Done())
        while isinstance(request := self._channel.receive(), m.RunTest):
            item = self._items.get(request.node_id)
            if item is None:
                reason = "The isolated process did not collect this test. Give it an id that is the same in every run."
                self._channel.send(m.Refused(reason))
                continue
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=self._items.get(request.following))
            self._channel.send(m.Done())
        os._exit(0)


def main() -> NoReturn:
    """Starts pytest with the arguments that the parent sends, and exits with its status."""
    channel = Channel[m.Request](m.Request)
    lifetime.become_disposable(int(sys.argv[1]))
    del sys.argv[1:]
    request = channel.receive()
    assert isinstance(request, m.Collect)
    os.chdir(request.folder)
    os.environ.pop("PYTEST_XDIST_WORKER", None)
    sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115 (the log is for what drivers say)
    os._exit(pytest.main(request.arguments, plugins=[_Servant(channel, request.worker_input)]))
