"""In this checkout, `pytest` runs the project's tests and `pytest --amd-backend=X` the curated suites."""

import pytest

pytest_plugins = ["pytester"]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("amd_backend") and not config.getoption("amd_suite") and not config.getoption("file_or_dir"):
        config.option.amd_suite = "all"
