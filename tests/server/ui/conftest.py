"""A headless Chromium, and a page in it that may load nothing from elsewhere."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.servers import PATIENCE

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
# So that the browser's own services reach nobody.
FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]

expect.set_options(timeout=1000 * PATIENCE)


# Playwright keeps an event loop running, beside which no other test could call `asyncio.run`.
@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        pytest.skip("the web page's tests need Chromium: install it, or name it in $CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def new_page(browser):
    """Opens a URL in a new profile. No script may fail, nor try what the policy forbids."""
    faults, contexts = [], []

    def new_page(url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(1000 * PATIENCE)
        origin = "/".join(url.split("/")[:3])
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.goto(url)
        return page

    yield new_page
    for context in contexts:
        context.close()
    assert faults == []
