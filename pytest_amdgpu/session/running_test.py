"""The test that is running, and what its checks have found so far."""

import pytest

from pytest_amdgpu.api.record import Record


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
