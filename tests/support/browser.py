"""A real Chromium that reaches only this machine. conftest.py makes fixtures of these."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from support.programs import need

LOOPBACK_ONLY = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
HOSTILE = '<img src=x onerror=alert(1)><a href="//x.invalid">&amp;</a></script>'
TIME_ZONE = "Asia/Kolkata"  # not UTC, nor whole hours from it

expect.set_options(timeout=45_000)


@contextlib.contextmanager
def chromium():
    program = need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=LOOPBACK_ONLY)


@contextlib.contextmanager
def console_window():
    """Tests share it, since a window takes far more CPU to open than a tab."""
    with chromium() as browser:
        window = browser.new_context(color_scheme="light", timezone_id=TIME_ZONE)
        window.new_page()  # or it would close with its last tab
        yield window


@contextlib.contextmanager
def console_page(window, charts):
    """A tab. An error of a script, a breach of the policy or a dialog fails the test."""
    complaints = []

    def note(message):
        if message.type == "error" and not _is_harmless(message):
            complaints.append(message.text)

    with window.new_page() as page:
        if not charts:  # the library takes a second of CPU to load
            page.route("**/plotly.js", lambda route: None)
        page.add_init_script("try { localStorage.clear() } catch {}")
        page.on("console", note)
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("dialog", lambda dialog: complaints.append(dialog.message))
        yield page
    assert not complaints, complaints


def _is_harmless(message):
    """A refused request, or the style sheet for Plotly's maps, which the policy keeps out."""
    is_sheet = "inline style" in message.text and "unsafe-hashes" not in message.text
    from_plotly = message.location["url"].endswith("/plotly.js")
    return "Failed to load resource" in message.text or (is_sheet and from_plotly)


def open_console(page, collector, view="overview"):
    """As the link that `serve` prints does."""
    page.goto(collector.link)
    page.wait_for_url("**/#overview")
    page.goto(f"{collector.admin_url}/#{view}")


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
