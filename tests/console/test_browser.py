"""The console in headless Chromium."""

import re
import shutil
import threading

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

import undodb
from tests.support.cli_harness import NAME, RENAME
from tests.support.console_harness import dsn, hold, post_letter  # noqa: F401
from tests.support.harness import act, lacks, rows, value
from undodb.console import standalone

pytestmark = pytest.mark.any_postgres

# ruff: noqa: F811

OFF_THE_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-software-rasterizer",
    "--disable-sync",
    "--no-first-run",
]
SCRIPT = "<script>document.title = 'ran'</script>"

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
        "console": lambda message: complaints.append(message.text),
        "pageerror": lambda error: complaints.append(error.message),
        "request": lambda request: request.url.startswith(address) or complaints.append(request.url),
    }
    tab.context.clear_cookies()
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.emulate_media(color_scheme="light")
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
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


def test_an_undo_by_keyboard_without_scripts(dsn, page, visit, without_scripts):
    act(dsn, RENAME, "bot")
    visit()
    for label in ("Updated 1 row", "Undo", "Undo now"):
        target = page.get_by_role("link" if label.startswith("Up") else "button", name=label, exact=True)
        expect(target).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.and_(page.locator(":focus")).count():
                break
        expect(target).to_be_focused()
        assert value(dsn, NAME) == "Mug"
        page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("By alice")
    assert value(dsn, NAME) == "Coffee mug"


def test_a_conflict_is_seen_before_anything_is_done(dsn, page, visit):
    handle = act(dsn, RENAME, "bot")
    act(dsn, "UPDATE products SET price = 1 WHERE id = 7", "Grace")
    visit(f"/actions/{handle}")
    press(page, "Undo")
    expect(page.get_by_role("alert")).to_contain_text("1 conflict")
    expect(page.get_by_text("changed later (by Grace")).to_be_visible()
    assert value(dsn, NAME) == "Mug"
    press(page, "Undo and merge")
    expect(page.get_by_role("status")).to_contain_text("Undone")
    assert rows(dsn, "SELECT name, price FROM products WHERE id = 7") == [("Coffee mug", 1)]


def test_an_approved_request_runs(dsn, page, visit):
    request = hold(dsn)
    visit()
    page.get_by_role("link", name="Approvals 1").click()
    expect(page.get_by_text("DELETE FROM events")).to_be_visible()
    press(page, "Approve")
    expect(page.get_by_role("status")).to_contain_text("Approved")
    with undodb.connect(dsn, actor="bot", autocommit=True) as conn:
        conn.run_approved(request)
    assert value(dsn, "SELECT count(*) FROM events") == 0
    assert value(dsn, "SELECT approved_by FROM undodb.history") == "alice (role postgres)"


def test_a_script_in_a_row_is_text_beside_the_old_value(dsn, page, visit):
    handle = act(dsn, f"UPDATE products SET name = $${SCRIPT}$$ WHERE id = 7")
    visit(f"/actions/{handle}")
    old, new = (
        page.get_by_role("cell", name=text, exact=True).bounding_box() for text in ("Coffee mug", SCRIPT)
    )
    assert old["y"] == new["y"]
    assert old["x"] < new["x"]
    assert (page.title(), page.locator("main script").count()) == ("Updated 1 row · undodb", 0)


def test_a_held_effect_counts_down_and_is_cancelled(dsn, page, visit):
    with undodb.connect(dsn, actor="bot", autocommit=True) as conn:
        conn.call(post_letter, to="Grace")
    page.clock.install()
    visit("/effects")
    expect(page.get_by_role("timer")).to_have_text(re.compile(r"Goes out in (1:00:00|5\d:\d\d)"))
    page.clock.fast_forward("30:00")
    expect(page.get_by_role("timer")).to_have_text(re.compile(r"Goes out in (30|2\d):\d\d"))
    page.clock.fast_forward("30:00")
    expect(page.get_by_role("timer")).to_contain_text("waits for a worker")
    press(page, "Cancel")
    expect(page.get_by_role("status")).to_contain_text("cancelled")
    assert value(dsn, "SELECT state FROM undodb.effects") == "cancelled"


def test_no_page_is_wider_than_a_phone(dsn, page, visit):
    long = "x" * 190
    handles = [
        act(dsn, f"UPDATE products SET name = '{long}' WHERE id = 7", long),
        act(dsn, f"INSERT INTO customers VALUES (3, '{long}')"),
    ]
    hold(dsn, f"DELETE FROM events WHERE note <> '{long}'")
    with undodb.connect(dsn, actor=long, autocommit=True) as conn, conn.task(long) as task:
        post_letter(to=long)
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")
    paths = ["/", f"/?actor={long}", "/approvals", "/effects", "/tasks", "/coverage", "/undo-since"]
    for path in [*paths, f"/tasks/{task.handle}", *(f"/actions/{handle}" for handle in handles)]:
        assert visit(path).ok
        assert page.evaluate("document.documentElement.scrollWidth") == 340, path
