import os

import pytest


@pytest.fixture(scope="session")
def require():
    """Skips when a rig is missing, except in CI, where that would hide everything that the rig tests."""

    def check(present, what):
        if not present:
            give_up = pytest.fail if os.environ.get("AMDGPU_REQUIRE_RIGS") == "1" else pytest.skip
            give_up(f"needs {what}; see tests/rigs/README.md")

    return check
