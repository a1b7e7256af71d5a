import shutil

import pytest

from moe_runner import replay
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace


@pytest.fixture(scope="module")
def run():
    return replay(make_tiny_trace(), TINY_MODEL, ep=4, execute=0)


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)


@pytest.fixture
def page(browser):
    """A browser tab without network access."""
    with browser.new_context(offline=True) as context:
        yield context.new_page()
