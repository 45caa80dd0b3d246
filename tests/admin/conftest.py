import pytest

from support.browser import chromium, console_page


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, asyncio.run() fails in its thread."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Its charts stay empty."""
    with console_page(browser, charts=False) as page:
        yield page


@pytest.fixture
def page_with_charts(browser):
    with console_page(browser, charts=True) as page:
        yield page
