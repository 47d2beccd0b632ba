"""The console in headless Chromium."""

import shutil
import threading

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from tests.support.harness import lacks
from undodb.console import standalone

PHONE = {"width": 340, "height": 640}
OFF_THE_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-software-rasterizer",
    "--disable-sync",
    "--no-first-run",
]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def tab():
    """One for all the tests, since a new window costs more than a test does."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        lacks("Chromium is not on PATH")
    with sync_playwright() as playwright:
        running = playwright.chromium.launch(executable_path=program, args=OFF_THE_NETWORK)
        yield running.new_page()
        running.close()


@pytest.fixture
def address(dsn):
    with standalone.listen(0) as listener:
        server = uvicorn.Server(
            uvicorn.Config(standalone.behind_token(dsn, "secret", "alice"), log_config=None)
        )
        thread = threading.Thread(target=server.run, args=[[listener]])
        root = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        yield root
        server.should_exit = True
        thread.join()


@pytest.fixture
def page(tab, address):
    """The tab, signed out. No page may break its policy or ask another server."""
    complaints = []
    listeners = {
        "console": lambda message: "status of 409" in message.text or complaints.append(message.text),
        "pageerror": lambda error: complaints.append(error.message),
        "request": lambda request: request.url.startswith(address) or complaints.append(request.url),
    }
    tab.context.clear_cookies()
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.emulate_media(color_scheme="light")
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    tab.goto("about:blank")  # Or it would go on refreshing itself.
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert complaints == []


@pytest.fixture
def visit(page, address):
    """`visit(path)` opens a page with the token."""
    return lambda path="/": page.goto(f"{address}{path}{'&' if '?' in path else '?'}token=secret")


@pytest.fixture
def without_scripts(tab):
    session = tab.context.new_cdp_session(tab)
    session.send("Emulation.setScriptExecutionDisabled", {"value": True})
    yield
    session.send("Emulation.setScriptExecutionDisabled", {"value": False})
    session.detach()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def tab_to(page, role, name):
    """Press Tab until the first such control has the focus."""
    target = page.get_by_role(role, name=name, exact=True).first
    expect(target).to_be_visible()
    page.wait_for_load_state()
    target.evaluate("target => { window.target = target }")
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement === window.target"):
            return
    raise AssertionError(f"Tab does not reach {name}")


def by_keyboard(page, *steps):
    """Reach each (role, name) with Tab, and press Enter on it."""
    for role, name in steps:
        tab_to(page, role, name)
        with page.expect_navigation():
            page.keyboard.press("Enter")
