"""Fixtures that run a real server and Chromium. Import them into a conftest.py or a test module:

from tests.browser import browser, dashboard, open_page  # noqa: F401

def test_tab(dashboard, open_page):
    page = open_page(f"{dashboard}/runs/my-run?tab=info")
"""

import shutil
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright
from waitress import create_server, wasyncore

from torchember.webapp import create_app

# The headless shell draws no browser window, so the tests take about half the CPU time.
_CHROMIUM_COMMANDS = ["chromium-headless-shell", "chromium", "chromium-browser"]
_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TIMEOUT_MS = 60_000  # a page can take 20 s to load on a machine that is running other jobs

expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def serve_app(app):
    """Run a WSGI app on a free loopback port, and yield its URL without a trailing slash."""
    sockets = {}
    server = create_server(app, map=sockets, host="127.0.0.1", port=0, threads=6)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.effective_port}"
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(lambda: wasyncore.close_all(sockets))
        thread.join()


@contextmanager
def launch_chromium():
    """Launch the Chromium on PATH, or else the one that Playwright installed."""
    with sync_playwright() as playwright:
        chromium_path = next(filter(None, map(shutil.which, _CHROMIUM_COMMANDS)), None)
        chromium = playwright.chromium.launch(executable_path=chromium_path, args=_CHROMIUM_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture(scope="module")
def browser():
    """Chromium, with module scope because Playwright's running event loop conflicts with other tests' asyncio code."""
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def dashboard(logdir):
    """The URL of a server for this test's log directory."""
    with serve_app(create_app(logdir)) as url:
        yield url


def wait_until_idle(page):
    """Wait until the page has loaded and no update is in progress."""
    page.wait_for_function("() => document.body?.dataset.ready && !document.querySelector('[aria-busy]')")


@pytest.fixture
def open_page(browser):
    """A function that opens a URL in a new browser context and waits until idle. Keywords go to `new_context`.

    The test fails on a console error or a request to another origin. Clear `page.errors` to allow an expected one.
    """
    pages = []

    def open_url(url, *, wait=True, **context_options):
        page = browser.new_context(**{"viewport": {"width": 1280, "height": 800}, **context_options}).new_page()
        pages.append(page)
        page.set_default_timeout(TIMEOUT_MS)
        page.errors = []

        def check_origin(request):
            target = urlsplit(request.url)
            if target.scheme not in ("data", "blob", "about") and target[:2] != urlsplit(url)[:2]:
                page.errors.append(f"request to {request.url}")

        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(error.stack or str(error)))
        page.on("request", check_origin)
        page.goto(url)
        if wait:
            wait_until_idle(page)
        return page

    yield open_url
    errors = [error for page in pages for error in page.errors]
    for page in pages:
        page.context.close()
    assert errors == []


def find_accessibility_violations(page):
    """Return the serious and critical violations that axe reports for the page."""
    violations = Axe().run(page).response["violations"]
    return [
        f"{violation['id']}: {node['html'][:160]} {node['failureSummary']}"
        for violation in violations
        if violation["impact"] in ("serious", "critical")
        for node in violation["nodes"][:3]
    ]
