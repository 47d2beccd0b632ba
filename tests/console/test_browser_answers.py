"""The console in headless Chromium: answering requests, effects and reviews, and stopping an agent."""

import re
import smtplib
from contextlib import suppress
from datetime import timedelta

import pytest
from playwright.sync_api import expect

import undodb
from benchmarks import receivers
from tests.support.browser import by_keyboard, press, tab_to
from tests.support.cli_harness import NAME, RENAME
from tests.support.console_harness import hold, post_letter
from tests.support.harness import rows, run, value

pytestmark = pytest.mark.any_postgres


STATES = "SELECT state FROM undodb.effects ORDER BY created_at"
ANSWERS = "SELECT status, reason FROM undodb.requests ORDER BY created_at"


@undodb.tool(tier="compensable", hold=timedelta(hours=1))
def mail_customer(port: int, subject: str) -> None:
    with smtplib.SMTP(receivers.HOST, port, local_hostname=receivers.HOST) as server:
        server.sendmail("shop@example.com", "grace@example.com", f"Subject: {subject}\r\n\r\nHello")


def _meet_a_later_change(_call):
    raise undodb.Conflict("The flag was changed later.")


@undodb.tool(tier="compensable", compensate=_meet_a_later_change)
def set_flag(name: str) -> None:
    pass


@pytest.fixture
def bot(dsn):
    with undodb.connect(dsn, actor="bot", autocommit=True) as conn:
        yield conn


@pytest.fixture
def mail():
    with receivers.mail_server() as running:
        yield running


def send_held(dsn):
    """As a worker does once the holds have run out."""
    run(dsn, "UPDATE undodb.tool_calls SET due_at = now() WHERE due_at IS NOT NULL")
    undodb.Worker(dsn, [mail_customer, set_flag]).run_once()


def click_twice(page, name):
    """A double click whose second half comes when the next page is there, and is not known for one."""
    button = page.get_by_role("button", name=name, exact=True).first
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    with page.expect_navigation():
        page.mouse.click(box["x"] + 9, box["y"] + 9)
    expect(page.get_by_role("button")).to_have_count(0)
    page.mouse.click(box["x"] + 9, box["y"] + 9)


def test_a_double_click_answers_one_request(dsn, page, visit):
    for number in (1, 2):
        hold(dsn, f"DELETE FROM events WHERE id = {number}")
    visit("/approvals")
    page.get_by_placeholder("Reason").first.fill("Only the first")
    click_twice(page, "Approve")
    expect(page.get_by_role("status")).to_contain_text(re.compile("Approved.*Only the first", re.DOTALL))
    expect(page.get_by_text("DELETE FROM events WHERE id = 1")).to_be_visible()
    assert rows(dsn, ANSWERS) == [("approved", "Only the first"), ("pending", None)]


def test_requests_are_answered_by_keyboard(dsn, page, visit, bot):
    hold(dsn, "TRUNCATE events")
    request = hold(dsn, "DELETE FROM events WHERE id = 1")
    visit("/approvals?page=7")
    expect(page.get_by_text("Every row of events goes.")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text(re.compile(r"not known|Nothing is waiting|\b1 rows"))
    tab_to(page, "textbox", "Reason, which the agent can read")
    page.keyboard.type("We need them\n")
    by_keyboard(page, ("button", "Deny"), ("link", "Back to Approvals, with 1 more waiting"))
    expect(page.get_by_text("Reason: We need them")).to_be_visible()
    by_keyboard(page, ("button", "Approve"))
    bot.run_approved(request)
    expect(page.get_by_role("status")).to_contain_text("Approved, and run")
    assert value(dsn, "SELECT approved_by FROM undodb.history") == "alice (role postgres)"


def test_the_inbox_refreshes_around_what_is_being_typed(dsn, page, visit):
    first, _ = hold(dsn, "DELETE FROM events WHERE id = 1"), hold(dsn, "DELETE FROM events WHERE id = 2")
    visit("/approvals")
    reasons = page.get_by_placeholder("Reason")
    reasons.first.fill("For the first")
    reasons.last.fill("For the second")
    approve = page.get_by_role("button", name="Approve").last
    approve.evaluate("""(button) => new MutationObserver(() => { window.wasDisabled = true })
                        .observe(button, {attributeFilter: ["aria-disabled"]})""")
    hold(dsn)
    run(dsn, "SELECT undodb.deny(%s::text)", [first])
    expect(page.get_by_text("Lately answered")).to_be_visible()
    assert [each.input_value() for each in reasons.all()] == ["For the second", ""]
    expect(reasons.first).to_be_focused()
    assert page.evaluate("window.wasDisabled")  # It had moved to where another button was.


def test_a_cancelled_email_is_never_sent_and_a_sent_one_offers_nothing(dsn, page, visit, bot, mail):
    for subject in ("Wrong", "Right"):
        bot.call(mail_customer, port=mail.port, subject=subject)
    visit("/effects")
    click_twice(page, "Cancel")
    expect(page.get_by_role("status")).to_contain_text("mail_customer is now cancelled")
    page.get_by_role("link", name="Back to Effects").click()
    expect(page.get_by_role("button", name="Cancel")).to_have_count(1)
    send_held(dsn)
    expect(page.get_by_text("Nothing is held")).to_be_visible()
    expect(page.get_by_role("button")).to_have_count(0)
    assert [message.splitlines()[0] for message in mail.messages] == ["Right"]

    page.get_by_role("link", name="Right").click()
    expect(page.get_by_role("status")).to_contain_text("the tool has no compensation")
    expect(page.get_by_role("button")).to_have_count(0)


def test_a_compensation_that_met_a_conflict_can_be_settled(dsn, page, visit, bot):
    run(dsn, "SELECT undodb.undo(%s::text)", [bot.call(set_flag, name="sale").action.handle])
    send_held(dsn)
    visit("/effects")
    expect(page.get_by_role("heading", name="Need a person")).to_be_visible()
    expect(page.get_by_role("button", name="Undo again")).to_be_visible()
    by_keyboard(page, ("button", "Leave it in effect"), ("link", "Back to Effects"))
    expect(page.get_by_role("heading", name="Need a person")).to_have_count(0)
    assert value(dsn, "SELECT undodb.status() -> 'needs_person'") == []


def test_an_actor_is_paused_and_resumed_by_keyboard(dsn, page, visit, bot, mail):
    handle = bot.execute(RENAME).action.handle
    hold(dsn)
    with bot.task("Write to Grace") as task:
        mail_customer(port=mail.port, subject="Hello")
    for path in ("/approvals", "/effects", "/tasks", f"/tasks/{task.handle}", f"/actions/{handle}", "/"):
        visit(path)
        expect(page.get_by_role("link", name="Pause bot").first).to_be_visible()
    by_keyboard(page, ("link", "Pause bot"), ("button", "Pause"))
    expect(page.get_by_role("status")).to_contain_text("By alice (role postgres)")
    expect(page.get_by_role("button")).to_have_count(0)
    with pytest.raises(undodb.Refused, match="paused"):
        bot.execute("DELETE FROM orders")
    send_held(dsn)
    assert mail.messages == []

    visit("/approvals")
    expect(page.get_by_text("bot is paused, so this call cannot run")).to_be_visible()
    visit("/effects")
    expect(page.get_by_text("Stays unsent while bot is paused")).to_be_visible()
    by_keyboard(page, ("link", "Resume bot"), ("button", "Resume"))
    send_held(dsn)
    assert len(mail.messages) == 1


def test_a_flagged_task_is_answered_from_its_diff(dsn, page, visit, bot):
    rules = [undodb.rules.ask(lambda _: "It renames a best seller")]
    with suppress(undodb.Error), bot.task("Rename the mug", rules=rules):
        bot.execute(RENAME)
        post_letter(to="Grace")
    visit("/approvals")
    by_keyboard(page, ("link", "Rename the mug"))
    for text in ("It renames a best seller", "Coffee mug", "post_letter", "still wait out a window"):
        expect(page.locator("main")).to_contain_text(text)
    click_twice(page, "Roll back")
    assert (value(dsn, NAME), value(dsn, STATES)) == ("Coffee mug", "cancelled")
    assert value(dsn, "SELECT reviewed_by FROM undodb.tasks") == "alice (role postgres)"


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
