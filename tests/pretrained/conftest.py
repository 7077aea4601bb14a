import os
from pathlib import Path

import pytest

CACHE = os.environ.get("HF_HOME") or str(Path.home() / ".cache/huggingface")


@pytest.fixture(autouse=True)
def shared_downloads(monkeypatch):
    monkeypatch.setenv("HF_HOME", CACHE)  # pytester gives each test a new home folder
