"""The console's pages of tasks and of effects."""

from contextlib import suppress
from datetime import timedelta

import pytest

import undodb
from tests.support.cli_harness import NAME, RENAME
from tests.support.console_harness import post_letter, ring_warehouse
from tests.support.harness import act, rows, snapshot, value

STATES = "SELECT state FROM undodb.effects ORDER BY created_at"


@undodb.tool(tier="compensable", compensate=lambda call: None, hold=timedelta(microseconds=1))
def book_courier(day: str) -> dict:
    return {"booking": 12}


@pytest.fixture
def bot(dsn):
    with undodb.connect(dsn, actor="bot", autocommit=True) as conn:
        yield conn


def test_a_held_effect_is_cancelled_under_the_persons_name(dsn, console, bot):
    assert "Nothing is held" in console.get("/effects").text
    with bot.task("Write to Grace"):
        post_letter(to="<b>Grace</b>")
        page = console.get().follow("Effects 1 waiting")
    assert "post_letter Held" in page.text
    assert "to <b>Grace</b> Goes out in 60 minutes" in page.text
    assert "post_letter is now cancelled" in page.press("Cancel").text
    assert value(dsn, STATES) == "cancelled"
    action = console.get().follow("Called post_letter")
    assert ("Undone By alice" in action.text, action.buttons) == (True, [])


def test_a_late_cancel_orders_no_compensation_unasked(dsn, console, bot):
    handle = bot.call(book_courier, day="Monday").action.handle
    page = console.get("/effects")
    undodb.Worker(dsn, [book_courier]).run_once()
    late = page.press("Cancel")
    assert (late.status, "sent meanwhile" in late.text, value(dsn, STATES)) == (409, True, "done")

    assert 'Result {"booking": 12}' in console.action(handle).text
    review = console.action(handle).press("Undo")
    assert "has a worker compensate" in review.text
    assert "A worker has yet to compensate" in review.press("Undo now").text
    assert value(dsn, STATES) == "compensating"


def test_unknown_effects_are_resolved(dsn, console, bot):
    for about in "abc":
        with suppress(TimeoutError):
            bot.call(ring_warehouse, about=about)
    page = console.get("/effects")
    assert "Need a person ring_warehouse Unknown" in page.text
    assert "no answer" in page.text
    assert page.press("It happened", outcome="maybe").status == 400
    for answer in ("It happened", "It did not happen", "Try again"):
        page = page.press(answer).follow("Back to Effects")
    assert rows(dsn, STATES) == [("done",), ("cancelled",), ("held",)]
    assert rows(dsn, "SELECT DISTINCT resolved_by LIKE '% (role postgres)' FROM undodb.effects") == [(True,)]


def test_a_task_is_found_shown_and_undone(dsn, console, bot):
    before = snapshot(dsn)
    with bot.task("Tidy <up>", key="tidy") as task:
        handles = [bot.execute(each).action.handle for each in (RENAME, "DELETE FROM orders WHERE id = 14")]
    with suppress(undodb.TaskRejected), bot.task("Too much", rules=[lambda _: "Not today"]):
        bot.execute("DELETE FROM customers")
    for name in ("tidy", task.handle[:8]):
        assert console.get(task=name).handles == handles[::-1]
    assert "Tidy" not in console.get("/tasks").follow("Rolled back").text
    assert "Why it was not kept Not today" in console.get("/tasks").follow("Too much").text

    page = console.get("/actions", handle=task.handle[:8])
    assert (page.handles, "name Coffee mug Mug" in page.text) == (handles, True)
    assert "Tidy <up> Rolled back" in page.press("Undo").press("Undo now").text
    assert snapshot(dsn) == before


def test_a_flagged_task_is_kept_and_its_held_effects_still_wait(dsn, console, bot):
    with suppress(undodb.Error), bot.task("Book", rules=[undodb.rules.ask(lambda _: "It is a Sunday")]):
        book_courier(day="Sunday")
    page = console.get().follow("Approvals 1 waiting").follow("Book")
    kept = page.press("Keep")
    assert "Kept by alice (role postgres)" in kept.text
    assert ("Its held effects still wait" in kept.text, kept.buttons) == (True, [])
    undodb.Worker(dsn, [book_courier]).run_once()
    assert (value(dsn, STATES), page.press("Roll back").status) == ("held", 403)


def test_what_remains_of_a_task_is_dealt_with(dsn, console, bot):
    with suppress(undodb.TaskRejected), bot.task("Rename", rules=[lambda _: False]):
        bot.execute(RENAME)
        act(dsn, "UPDATE products SET name = 'Cup' WHERE id = 7")
    page = console.get("/tasks", state="needs_attention").follow("Rename")
    assert "is still in effect" in page.text
    assert "Dealt with by alice (role postgres)" in page.press("Mark as dealt with").text
    assert (value(dsn, "SELECT state FROM undodb.tasks"), value(dsn, NAME)) == ("rolled_back", "Cup")


def test_an_undo_takes_no_step_that_a_task_made_after_the_review(dsn, console, bot):
    with bot.task("Tidy up") as task:
        bot.execute(RENAME)
        review = console.get(f"/tasks/{task.handle}").press("Undo")
        post_letter(to="Grace")
    again = review.press("Undo now")
    assert (again.status, len(again.handles)) == (409, 2)
    assert (value(dsn, NAME), value(dsn, STATES)) == ("Mug", "held")
    again.press("Undo now")
    assert (value(dsn, NAME), value(dsn, STATES)) == ("Coffee mug", "cancelled")


def test_a_review_keeps_a_tools_name_and_says_how_long_effects_wait(console, bot):
    doubt = undodb.rules.ask(lambda _: "post_letter goes to a stranger")
    with bot.task("Write to Grace", rules=[doubt]) as task:
        post_letter(to="Grace")
    page = console.get(f"/tasks/{task.handle}").text
    assert "post_letter goes to a stranger." in page
    assert "a window of 10 minutes" in page
