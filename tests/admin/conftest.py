import pytest

from support.browser import console_page, console_window


@pytest.fixture(scope="module")
def window():
    """Not for the session: while Playwright runs, asyncio.run() fails in its thread."""
    with console_window() as window:
        yield window


@pytest.fixture
def page(window):
    """Its charts stay empty."""
    with console_page(window, charts=False) as page:
        yield page


@pytest.fixture
def page_with_charts(window):
    with console_page(window, charts=True) as page:
        yield page
