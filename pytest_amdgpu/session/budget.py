"""Leaves out the curated cells that would start after --amd-budget has run out."""

import pytest

from pytest_amdgpu.session.node_ids import is_curated, key_of
from pytest_amdgpu.session.run import Run


class Budget:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_measured = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """One cell is always measured, so that resuming with any budget comes to an end."""
        if not is_curated(item.nodeid) or key_of(item.nodeid).id in self._run.inputs.resumed:
            return None
        if not self._has_measured or self._run.seconds_left() > 0:
            self._has_measured = True
            return None
        item.session._setupstate.teardown_exact(nextitem)  # the last test was torn down for this one
        return True
