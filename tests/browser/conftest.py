"""A real Chromium for the tests of matrix.html."""

import importlib.util
import os
import shutil

import pytest

from pytest_amdgpu.report.html import render


# Not for the whole session: Playwright keeps an event loop running, which unrelated tests would meet.
@pytest.fixture(scope="module")
def chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable or not importlib.util.find_spec("playwright"):
        give_up = pytest.fail if os.environ.get("AMDGPU_REQUIRE_RIGS") == "1" else pytest.skip
        give_up(f"needs chromium on PATH (found: {executable}) and the playwright package, from the dev extra")

    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_report(chromium, tmp_path):
    """Opens a matrix's page, and fails the test if the page logs anything or asks for another resource."""
    path = tmp_path / "matrix.html"
    contexts = []
    complaints = []

    def note_request(request):
        if request.url.split("#")[0] != path.as_uri():
            complaints.append(f"requested {request.url}")

    def open_page(matrix, fragment="", **options):
        path.write_text(render(matrix), encoding="utf-8")
        contexts.append(chromium.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", note_request)
        page.goto(path.as_uri() + fragment)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert complaints == []
