"""The test that is running, and what its checks have found so far."""

import contextlib
from collections.abc import Iterator

import pytest

from pytest_amdgpu.api.record import Record


class RunningTest:
    item: pytest.Item

    def __init__(self) -> None:
        self.record = Record()
        self.is_judged = False
        """Whether its cell is made from its record. That of a suite, or of a resumed test, comes from elsewhere."""

    @contextlib.contextmanager
    def off_the_record(self) -> Iterator[None]:
        record, self.record = self.record, Record(["*"])
        try:
            yield
        finally:
            self.record = record
