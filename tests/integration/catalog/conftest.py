import shutil

import pytest
from playwright.sync_api import sync_playwright

from support import showcase


@pytest.fixture(scope="session")
def shown(sizer, outline_of):
    return showcase.build(sizer.engine, outline_of)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser):
    """Every visit also proves that the page asks for no other file, and that no script fails or opens a dialog."""
    troubles, contexts = [], []

    def open_page(path, link="", **options):
        contexts.append(browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"], **options))
        page, address = contexts[-1].new_page(), path.as_uri()
        page.on("request", lambda request: request.url.startswith((address, "data:")) or troubles.append(request.url))
        for event in ("pageerror", "dialog", "requestfailed"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.goto(address + link)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not troubles
