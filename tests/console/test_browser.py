"""The console in headless Chromium: the history, and undoing."""

import re
import time
from datetime import datetime

import pytest
from playwright.sync_api import expect

import undodb
from tests.support.browser import PHONE, by_keyboard, press, tab_to
from tests.support.cli_harness import NAME, RENAME
from tests.support.console_harness import hold, post_letter
from tests.support.harness import act, rows, run, snapshot, undo, value

pytestmark = pytest.mark.any_postgres


SCRIPT = "<script>document.title = 'ran'</script>"
TOO_SMALL = """[...document.querySelectorAll("button, .button, .pause, .tabs a, summary")]
    .filter((each) => each.checkVisibility() && Math.min(each.offsetWidth, each.offsetHeight) < 44)
    .map((each) => each.outerHTML)"""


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
    expect(page.get_by_text("changed later").first).to_be_visible()
    assert value(dsn, NAME) == "Mug"
    press(page, "Undo and merge")
    expect(page.get_by_role("status")).to_contain_text("Undone")
    assert rows(dsn, "SELECT name, price FROM products WHERE id = 7") == [("Coffee mug", 1)]


def test_a_script_in_a_row_is_text_beside_the_old_value(dsn, page, visit):
    handle = act(dsn, f"UPDATE products SET name = $${SCRIPT}$$ WHERE id = 7")
    visit(f"/actions/{handle}")
    old, new = (
        page.get_by_role("cell", name=text, exact=True).bounding_box() for text in ("Coffee mug", SCRIPT)
    )
    assert old["y"] == new["y"]
    assert old["x"] < new["x"]
    assert (page.title(), page.locator("main script").count()) == ("Updated 1 row · undodb", 0)


def test_pages_and_buttons_fit_a_phone(dsn, page, visit):
    long = "x" * 190
    handles = [
        act(dsn, f"UPDATE products SET name = '{long}' WHERE id = 7", long),
        act(dsn, f"INSERT INTO customers VALUES (3, '{long}')"),
    ]
    hold(dsn, f"DELETE FROM events WHERE note <> '{long}'")
    with undodb.connect(dsn, actor=long, autocommit=True) as conn, conn.task(long) as task:
        post_letter(to=long)
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    paths = [
        "/",
        f"/?actor={long}",
        "/approvals",
        "/effects",
        "/tasks",
        "/coverage",
        "/undo-since",
        "/actor?actor=bot",
    ]
    for path in [*paths, f"/tasks/{task.handle}", *(f"/actions/{handle}" for handle in handles)]:
        assert visit(path).ok
        assert page.evaluate("document.documentElement.scrollWidth") == 340, path
        assert page.evaluate(TOO_SMALL) == [], path


def test_on_a_phone_the_filters_leave_room_for_the_actions(dsn, page, visit):
    act(dsn, RENAME, "bot")
    act(dsn, "DELETE FROM orders", "Grace")
    page.set_viewport_size(PHONE)
    visit()
    expect(page.get_by_role("link", name="Deleted 4 rows")).to_be_in_viewport()
    page.get_by_text("Filters", exact=True).click()
    page.get_by_label("Actor", exact=True).fill("bot")
    press(page, "Filter")
    expect(page.get_by_text("Filters: bot")).to_be_visible()
    expect(page.locator(".entry")).to_have_count(1)


def test_a_review_says_what_it_will_write(dsn, page, visit):
    added = act(dsn, "INSERT INTO customers SELECT n, n || '@example.com' FROM generate_series(101, 140) n")
    visit(f"/actions/{added}")
    press(page, "Undo")
    offer = page.get_by_role("region", name="Take back all of it")
    expect(offer).to_contain_text("deletes 40 rows from public.customers")
    expect(offer).to_contain_text("Will delete")
    expect(offer.get_by_role("cell", name="101@example.com")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("Restores")

    visit(f"/actions/{act(dsn, RENAME)}")
    press(page, "Undo")
    expect(offer).to_contain_text("updates 1 row in public.products")
    expect(offer.get_by_role("row", name="name Mug Coffee mug")).to_be_visible()

    visit(f"/actions/{act(dsn, 'DROP TABLE orders')}")
    press(page, "Undo")
    expect(offer).to_contain_text("creates table public.orders")
    expect(offer.get_by_role("row", name="14 2")).to_be_visible()
    press(page, "Undo now")
    press(page, "Redo")
    expect(offer).to_contain_text("drops table public.orders")
    expect(offer).not_to_contain_text("creates")


@pytest.fixture
def in_tokyo(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def test_a_conflict_is_in_local_time_and_back_returns_to_it(dsn, page, visit, in_tokyo):
    handle = act(dsn, RENAME, "bot")
    visit(f"/actions/{handle}")
    press(page, "Undo")
    expect(page.get_by_role("status")).to_contain_text("Nothing is in the way")
    later = act(dsn, "UPDATE products SET name = 'Cup' WHERE id = 7", "Grace")
    press(page, "Undo now")
    moment = value(dsn, "SELECT created_at FROM undodb.history WHERE handle = %s", [later])
    expect(page.locator("main")).to_contain_text(f"{moment.astimezone():%Y-%m-%d %H:%M:%S}")
    expect(page.locator("main")).not_to_contain_text("+00")
    page.get_by_role("link", name="See what Grace did").click()
    expect(page.locator("h1")).not_to_contain_text("Undo this")
    page.go_back()
    expect(page.get_by_role("alert")).to_contain_text("1 conflict")


def test_no_way_round_is_offered_where_there_is_none(dsn, page, visit):
    handle = act(dsn, RENAME, "bot")
    run(dsn, "ALTER TABLE products ADD CHECK (name <> 'Coffee mug')")
    visit(f"/actions/{handle}")
    press(page, "Undo")
    expect(page.get_by_role("alert")).to_contain_text("1 conflict")
    expect(page.locator("main")).not_to_contain_text("way round")
    expect(page.get_by_role("button")).to_have_count(0)


def test_filters_take_what_people_type(dsn, page, visit):
    def filtered(**typed):
        visit()
        for label, text in typed.items():
            page.get_by_label(label, exact=True).fill(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        return page.locator(".entry .headline").all_inner_texts()

    old = act(dsn, RENAME, "bot")
    act(dsn, "DELETE FROM customers WHERE id = 2", "Grace")
    run(dsn, "UPDATE undodb.actions SET created_at = '2020-02-02 12:00' WHERE handle = %s", [old])
    assert filtered(Since="2020-02-02", Until="2020-02-02 ") == ["Updated 1 row"]
    assert filtered(Since="Yesterday ", Until="today") == ["Deleted 2 rows"]
    assert filtered(Actor="bot ", Table=" products ") == ["Updated 1 row"]

    undo(dsn, act(dsn, "DROP TABLE orders"))
    assert filtered(Table="orders") == ["Undid 1 action", "Dropped table public.orders", "Deleted 2 rows"]
    expect(page.locator("main")).not_to_contain_text("not recorded")
    assert filtered(Table="events") == []
    expect(page.get_by_role("status")).to_contain_text("This table is not recorded")


def test_a_task_and_a_period_are_undone_by_keyboard(dsn, page, visit):
    before = snapshot(dsn)
    with undodb.connect(dsn, actor="bot", autocommit=True) as conn:
        with conn.task("Rename the mug"):
            conn.execute(RENAME)
        conn.execute("DELETE FROM orders")
    visit()
    by_keyboard(
        page, ("link", "Tasks"), ("link", "Rename the mug"), ("button", "Undo"), ("button", "Undo now")
    )
    expect(page.get_by_role("status")).to_contain_text(
        re.compile(rf"Undone\s*By alice.* at {datetime.now().astimezone():%Y}-", re.DOTALL)
    )
    by_keyboard(page, ("link", "bot"), ("link", "Undo everything bot did since…"))
    tab_to(page, "textbox", "Since")
    page.keyboard.type("1h\n")
    by_keyboard(page, ("button", "Undo now"))
    assert snapshot(dsn) == before
