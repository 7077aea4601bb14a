"""A real Chromium for the tests of matrix.html and of the site."""

import importlib.util
import os
import shutil

import pytest

from pytest_amdgpu.report.html import render
from pytest_amdgpu.report.site.build import build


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


@pytest.fixture(params=[1280, 375], ids=["desktop", "phone"])
def viewport(request):
    return {"width": request.param, "height": 740}


@pytest.fixture
def complaints():
    """Fails the test if a page logged anything, or asked for a resource that is not its own."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def open_url(chromium, complaints):
    contexts = []

    def open_page(url, own, **options):
        contexts.append(chromium.new_context(offline=url.startswith("file:"), **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: request.url.startswith(own) or complaints.append(f"requested {request.url}"))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()


@pytest.fixture
def open_report(open_url, tmp_path):
    path = tmp_path / "matrix.html"

    def open_page(matrix, fragment="", **options):
        path.write_text(render(matrix), encoding="utf-8")
        return open_url(path.as_uri() + fragment, path.as_uri(), **options)

    return open_page


@pytest.fixture
def open_site(open_url, tmp_path):
    folder = tmp_path / "site"

    def open_page(matrices, fragment="", **options):
        build(matrices, folder)
        return open_url((folder / "index.html").as_uri() + fragment, f"{folder.as_uri()}/", **options)

    return open_page
