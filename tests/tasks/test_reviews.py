"""The third verdict: a task that waits for a person."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import undodb
from tests.support.cli_harness import cli
from tests.support.harness import as_role, rows, run, snapshot, undo, value
from tests.support.outside_world import new_world, shop, states, task_state  # noqa: F401
from undodb import rules

REFUND = "UPDATE orders SET status = 'refunded' WHERE id <= 2"
CONCERN = "it changes 2 rows, and may change 1"


def flagged(conn, world, **options):
    with conn.task("Refund order 1", rules=[rules.ask(rules.max_rows(1))], **options) as task:
        conn.execute(REFUND)
        conn.call(world.open_ticket, "a")
        conn.call(world.send_email, "a@example.com")
    assert (task.state, task.reasons) == ("in_review", [CONCERN])
    return task


def run_out_of_time(dsn):
    run(dsn, "UPDATE undodb.task_runs SET review_until = now()")


@pytest.mark.parametrize("staged", [False, True])
def test_it_waits_and_once_kept_its_held_effects_wait_out_a_window(world, dsn, agent, staged):
    task = flagged(agent(dsn), world, staged=staged)
    assert (world.work(dsn), task_state(dsn, task.handle), task.wait(0)) == ({}, "in_review", "in_review")
    assert value(dsn, "SELECT count(*) FROM undodb.diff(%s::text)", [task.handle]) == 2
    assert value(dsn, "SELECT undodb.status() -> 'work' -> 'in_review'") == 1

    sends_at = value(dsn, "SELECT undodb.keep_task(%s)", [task.handle])
    assert timedelta(minutes=9) < sends_at - datetime.now(UTC) <= timedelta(minutes=10)
    assert value(dsn, "SELECT undodb.keep_task(%s)", [task.handle]) == sends_at
    assert (task.wait(), task.reasons, world.work(dsn)) == ("kept", [CONCERN], {})
    with pytest.raises(undodb.Refused, match="is kept, and waits for no answer"):
        run(dsn, "SELECT undodb.roll_back_task(%s)", [task.handle])

    undo(dsn, task.handle)
    world.work(dsn)
    assert (task_state(dsn, task.handle), world.log) == ("rolled_back", [("open", "a"), ("close", "a")])


def test_after_the_window_they_are_sent(world, dsn, either):
    run(dsn, "SELECT undodb.set_policy('review_hold', '0')")
    task = flagged(either(dsn), world)
    task.keep()
    assert (task.state, world.work(dsn)) == ("kept", {"done": 1})
    assert value(dsn, "SELECT reviewed_by = session_user FROM undodb.tasks")


@pytest.mark.parametrize("way", ["sql", "python", "undo", "worker", "wait", "key"])
def test_each_way_back_leaves_nothing(world, dsn, agent, way):
    before, conn = snapshot(dsn), agent(dsn)
    task, why = flagged(conn, world, key="refund"), "nobody answered its review in time"
    match way:
        case "sql":
            run(dsn, "SELECT undodb.roll_back_task(%s, 'Too many')", [task.handle])
            why = "a person rolled it back: Too many"
            assert task.wait() == "rolled_back"
        case "python":
            task.roll_back(why := "Too many")
        case "undo":
            undo(dsn, task.handle)
            why = "undid it"
            world.work(dsn)
        case "worker":
            run_out_of_time(dsn)
            world.work(dsn)
        case "wait":
            run_out_of_time(dsn)
            assert task.wait() == "rolled_back"
        case "key":
            with pytest.raises(undodb.Refused, match="waits for a person"):
                conn.task("Refund order 1", key="refund").begin()
            run_out_of_time(dsn)
            with conn.task("Refund order 1", key="refund") as again:
                assert again.handle != task.handle
    [(state, reasons)] = rows(dsn, "SELECT state, reasons FROM undodb.tasks WHERE handle = %s", [task.handle])
    assert (state, why in reasons[0], snapshot(dsn)) == ("rolled_back", True, before)
    assert (states(dsn), world.log) == (["compensated", "cancelled"], [("open", "a"), ("close", "a")])


def test_a_late_answer_does_not_keep_it(world, dsn, agent):
    task = flagged(agent(dsn), world)
    run_out_of_time(dsn)
    with pytest.raises(undodb.Expired, match="undodb task roll-back"):
        task.keep()


def test_of_two_answers_at_once_only_one_counts(world, dsn, agent):
    task = flagged(agent(dsn), world)
    with ThreadPoolExecutor() as pool:
        calls = [f"SELECT undodb.{verb}_task('{task.handle}')" for verb in ("keep", "roll_back")]
        kept, rolled_back = (each.exception() is None for each in [pool.submit(run, dsn, c) for c in calls])
    assert kept != rolled_back
    assert value(dsn, "SELECT count(*) FROM orders WHERE status = 'refunded'") == (2 if kept else 0)


def test_an_agent_cannot_keep_its_own_task(world, dsn, agent, new_role):
    role = new_role()
    run(dsn, f"GRANT ALL ON orders TO {role}")
    task = flagged(agent(as_role(dsn, role)), world)
    with pytest.raises(undodb.Refused, match="operator"):
        task.keep()
    with pytest.raises(undodb.Refused, match="has ended"):
        run(as_role(dsn, role), "SELECT undodb._keep_task(%s, %s)", [task.handle, task._lease.id])
    with pytest.raises(undodb.Refused):
        agent(dsn).execute("SELECT undodb.keep_task(%s)", [task.handle])
    assert task_state(dsn, task.handle) == "in_review"


def test_a_rejection_outweighs_a_question_and_a_judge_may_ask(dsn, agent):
    conn = agent(dsn)
    doubt = undodb.Verdict(keep=False, ask=True, reason="Two?")

    def end(**options):
        with conn.task("Refund order 1", **options) as task:
            conn.execute(REFUND)
        reasons = task.reasons
        task.roll_back()
        return reasons

    with pytest.raises(undodb.TaskRejected) as caught:
        end(rules=[rules.ask(lambda _: "Hm"), rules.max_rows(1)])
    assert caught.value.reasons == [CONCERN]
    with pytest.raises(undodb.TaskRejected, match="the judge rejected it"):
        end(rules=[rules.ask(lambda _: "Hm")], judge=lambda _: False)
    assert end(judge=lambda _: doubt) == ["the judge has doubts: Two?"]
    several = rules.ask([lambda _: 1 / 0, rules.invariant("SELECT false"), lambda _: None])
    assert [each[:12] for each in end(rules=[several, lambda _: doubt])] == [
        "Two?",
        "the rule <la",
        "an invariant",
    ]
    with pytest.raises(TypeError, match="ask takes a rule"):
        rules.ask("max_rows")


@pytest.mark.any_postgres
def test_the_commands(world, dsn, agent):
    first = flagged(agent(dsn), world)
    shown = cli("task", "show", first.handle[:8], "--dsn", dsn).text
    assert all(part in shown for part in (CONCERN, "undodb task keep", "it is rolled back"))
    assert first.handle in cli("task", "list", "--state", "in_review", "--dsn", dsn).text
    said = cli("task", "roll-back", first.handle[:8], "--reason", "No", "--dsn", dsn).text
    assert "waits for a worker to compensate it" in said
    assert "waits for no answer" in cli("task", "keep", first.handle, "--dsn", dsn).err

    second = flagged(agent(dsn), world)
    assert "Its held calls wait until" in cli("task", "keep", second.handle[:8], "--dsn", dsn).text
    assert json.loads(cli("task", "keep", second.handle, "--json", "--dsn", dsn).text)["sends_at"]


def test_forgetting_a_row_erases_the_reasons_that_may_quote_it(dsn, agent):
    conn = agent(dsn)
    for order, reason in ((1, "it is about Ann"), (2, "it quotes public.orders (1)"), (3, "it is late")):
        with conn.task("Refund", rules=[rules.ask(lambda _, reason=reason: reason)]):
            conn.execute("UPDATE orders SET status = 'refunded' WHERE id = %s", [order])
    run(dsn, """SELECT undodb.forget('orders', '{"id": 1}')""")
    erased = (["its reasons were erased when a row was forgotten"],)
    assert rows(dsn, "SELECT reasons FROM undodb.tasks ORDER BY created_at") == [
        erased,
        erased,
        (["it is late"],),
    ]
