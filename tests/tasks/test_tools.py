"""Tool calls outside a task: their journal, approvals, holds and undo."""

import asyncio
import inspect
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from urllib.error import HTTPError

import psycopg
import pytest
from langchain_core.tools import tool as langchain_tool
from pydantic import SecretStr

import undodb
from tests.support.harness import as_role, connect, rows, run, undo, value
from tests.support.outside_world import NOW, approve_all, new_world, shop, states  # noqa: F401
from tests.support.wrapper import held


def test_a_tool_keeps_its_signature_and_docstring(world):
    @undodb.tool(tier="safe")
    async def look_up(order: int, *, fresh: bool = False) -> str:
        """Find an order."""
        return f"order {order}"

    assert (world.open_ticket.__name__, world.open_ticket.__doc__) == ("open_ticket", "Open a ticket.")
    assert str(inspect.signature(look_up)) == "(order: int, *, fresh: bool = False) -> str"
    assert inspect.iscoroutinefunction(look_up)
    assert asyncio.run(look_up(7)) == "order 7"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tier": "reversible"}, "its tier is safe"),
        ({"tier": "compensable"}, "nothing would take it back"),
        ({"tier": "safe", "hold": NOW}, "changes nothing"),
        ({"hold": 5}, "timedelta"),
        ({"volatile": ["nonce"]}, "no parameter nonce"),
        ({"compensate": "refund"}, "functions"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_when_defined(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        undodb.tool(**options)(lambda amount: None)


def test_only_a_safe_tool_runs_outside_a_task_or_connection(world, dsn, agent):
    with pytest.raises(undodb.Refused, match=r"conn\.call\(wire_money"):
        world.wire_money(5)
    with pytest.raises(TypeError, match=r"@undodb\.tool"):
        agent(dsn).call(print)
    assert world.log == []


def test_a_safe_call_is_not_journaled(dsn, either):
    result = either(dsn).call(undodb.tool(tier="safe")(lambda n: n + 1), 1)
    assert (result.value, result.action, states(dsn)) == (2, None, [])


def test_a_compensable_call_is_journaled_before_it_starts_and_undone_by_a_worker(dsn, either):
    seen, closed, told = [], [], []

    @undodb.tool(tier="compensable", compensate=closed.append)
    def open_ticket(title, idempotency_key):
        seen.append((states(dsn), idempotency_key))
        return {"id": 1}

    result = either(dsn, on_action=told.append).call(open_ticket, title="Refund")
    handle = result.action.handle
    assert (result.value, result.action.tier, told) == ({"id": 1}, "compensable", [result.action])
    assert seen == [(["running"], handle)]
    assert rows(dsn, "SELECT handle, statement FROM undodb.history") == [(handle, "open_ticket(...)")]

    assert [undo(dsn, handle)["status"] for _ in range(2)] == ["compensating"] * 2
    assert undodb.Worker(dsn, [open_ticket]).run_once() == {"compensated": 1}
    [call] = closed
    assert (call.args, call.result, call.handle) == ({"title": "Refund"}, {"id": 1}, handle)
    assert call.idempotency_key != handle
    assert undo(dsn, handle)["status"] == "already_undone"


def test_async_tools_and_compensations_run_on_any_connection(dsn, either):
    log = []

    async def cancel(call):
        await asyncio.sleep(0)
        log.append(("cancel", undodb.current_call().result))

    @undodb.tool(tier="compensable", compensate=cancel)
    async def book(room):
        await asyncio.sleep(0)
        return undodb.current_call().args["room"]

    conn = either(dsn)
    conn.undo(conn.call(book, 7).action.handle)
    undodb.Worker(dsn, [book]).run_once()
    assert log == [("cancel", 7)]


def test_an_undo_that_rolls_back_or_is_dry_orders_nothing(world, dsn, agent):
    conn = agent(dsn)
    handle = conn.call(world.open_ticket, "a").action.handle
    assert conn.undo(handle, dry_run=True).status == "compensating"
    with conn.transaction(force_rollback=True):
        conn.undo(handle)
    assert (world.work(dsn), states(dsn)) == ({}, ["done"])


def test_the_undo_of_an_effect_cannot_be_redone(world, dsn, agent):
    conn = agent(dsn)
    undone = conn.undo(conn.call(world.send_email, "a@example.com").action.handle)
    with pytest.raises(undodb.NotUndoable, match="only its tool"):
        conn.undo(undone.handle)


def test_an_irreversible_call_waits_for_a_person_and_runs_once(world, dsn, either):
    conn = either(dsn)
    request = held(conn.call, world.wire_money, 5, request_id="first")
    assert (request.statement, request.preview.tier) == ('wire_money({"amount": 5})', "irreversible")
    approve_all(dsn)
    assert held(conn.call, world.wire_money, 6).id != request.id
    assert world.log == []

    action = conn.call(world.wire_money, 5, request_id="second").action
    assert (action.tier, action.undo_until, world.log) == ("irreversible", None, [("wire", 5)])
    assert value(dsn, "SELECT approved_by FROM undodb.history") == "postgres"
    held(conn.call, world.wire_money, 5)
    with pytest.raises(undodb.NotUndoable, match="has been made"):
        conn.undo(action.handle)


def test_run_approved_and_on_approval_work_for_tools(world, dsn, either):
    conn = either(dsn)
    request = held(conn.call, world.wire_money, 5, request_id="!")
    approve_all(dsn)
    assert conn.run_approved(request.id).value == "sent 5!"
    with pytest.raises(undodb.Refused, match="has been used"):
        conn.run_approved(request.id)
    with pytest.raises(undodb.Denied):
        either(dsn, on_approval=lambda _: False).call(world.wire_money, 6)
    assert either(dsn, on_approval=lambda _: True).call(world.wire_money, 7).value == "sent 7"
    assert world.log == [("wire", 5), ("wire", 7)]


@pytest.mark.parametrize("tier", [lambda: 1 / 0, lambda: "fine", lambda: None, lambda: "compensable"])
def test_a_tier_in_doubt_is_irreversible(dsn, agent, tier):
    assert held(agent(dsn).call, undodb.tool(tier=tier)(lambda: pytest.fail("it ran"))).reasons


def test_a_held_effect_is_sent_after_its_window_or_cancelled_in_it(world, dsn, either):
    @undodb.tool(tier="compensable", hold=timedelta(minutes=5))
    def later():
        pytest.fail("it was not due")

    conn = either(dsn)
    sent, cancelled = (conn.call(world.send_email, f"{name}@example.com") for name in ("a", "b"))
    waiting = conn.call(later).action
    assert (sent.value, world.log) == (None, [])
    assert timedelta(minutes=4) < waiting.undo_until - datetime.now(UTC) <= timedelta(minutes=5)

    assert conn.undo(cancelled.action.handle).status == "undone"
    undodb.Worker(dsn, [world.send_email, later]).run_once()
    assert (world.log, states(dsn)) == ([("mail", "a@example.com")], ["done", "cancelled", "held"])
    with pytest.raises(undodb.NotUndoable, match="no compensation"):
        conn.undo(sent.action.handle)


def test_an_approved_held_effect_can_still_be_cancelled(world, dsn, agent):
    conn = agent(dsn, on_approval=lambda _: True)
    action = conn.call(world.send_email, "a@elsewhere.test").action
    assert (action.tier, conn.undo(action.handle).status) == ("irreversible", "undone")
    assert world.work(dsn) == {}


def test_a_held_effect_goes_with_its_transaction_and_a_made_call_outlives_it(world, dsn, either):
    conn = either(dsn, autocommit=False)
    conn.call(world.send_email, "a@example.com")
    conn.call(world.open_ticket, "a")
    conn.rollback()
    assert states(dsn) == ["done"]

    conn.execute("UPDATE orders SET status = 'x' WHERE id = 1")
    transaction = conn.call(world.send_email, "b@example.com").action.transaction
    conn.commit()
    assert undo(dsn, transaction)["rows"] == 1
    assert states(dsn) == ["done", "cancelled"]


def test_a_paused_actor_makes_no_call_and_its_held_ones_wait(world, dsn, agent):
    conn = agent(dsn)
    conn.call(world.send_email, "a@example.com")
    run(dsn, "SELECT undodb.pause('bot')")
    with pytest.raises(undodb.Refused, match="paused"):
        conn.call(world.open_ticket, "a")
    assert (world.work(dsn), world.log) == ({}, [])
    run(dsn, "SELECT undodb.resume('bot')")
    assert world.work(dsn) == {"done": 1}


def test_a_worker_gets_the_very_arguments(dsn, agent):
    got = []

    @undodb.tool(tier="compensable", hold=NOW)
    def pay(amount: Decimal, /, when: datetime, blob, note, **more):
        got.append((amount, when, blob, note, more))

    when, note = datetime(2030, 1, 2, tzinfo=UTC), "nul \0, lone \ud800, é '; --"
    agent(dsn).call(pay, Decimal("0.10"), when, b"\xff", note, z={"b": 1, "a": [None, 2**70]})
    undodb.Worker(dsn, [pay]).run_once()
    assert got == [(Decimal("0.10"), when, b"\xff", note, {"z": {"b": 1, "a": [None, 2**70]}})]
    assert value(dsn, "SELECT args FROM undodb.effects")["note"] == note


@pytest.mark.parametrize("bad", [object(), float("nan"), iter([1]), Decimal(1), SecretStr("s")])
def test_an_argument_that_would_not_arrive_is_refused(dsn, agent, bad):
    with pytest.raises(TypeError, match="Nothing was run"):
        agent(dsn).call(undodb.tool(tier="compensable", hold=NOW)(lambda thing: None), bad)
    assert states(dsn) == []


def test_arguments_are_shown_whatever_backslashes_mean_to_the_session(world, dsn, agent):
    agent(dsn).call(world.open_ticket, "a", request_id="r")
    with connect(dsn, options="-c standard_conforming_strings=off") as conn:
        notices = []
        conn.add_notice_handler(notices.append)
        shown = conn.execute("SELECT args FROM undodb.effects").fetchall()
    assert (shown, notices) == ([({"title": "a", "request_id": "r"},)], [])


def test_a_result_that_is_no_json_is_returned_and_journaled_as_text(dsn, agent):
    odd = object()
    assert agent(dsn).call(undodb.tool(tier="compensable", compensate=id)(lambda: odd)).value is odd
    assert value(dsn, "SELECT result FROM undodb.effects") == {"$repr": repr(odd)}


def test_a_call_that_raises_did_not_happen_unless_it_was_cut_off(world, dsn, either):
    conn = either(dsn)
    world.failures["open"] = [ValueError("no such queue"), TimeoutError()]
    for error in (ValueError, TimeoutError):
        with pytest.raises(error):
            conn.call(world.open_ticket, "a")
    assert (world.work(dsn), states(dsn)) == ({}, ["failed", "unknown"])

    failed, unknown = (
        handle for (handle,) in rows(dsn, "SELECT handle FROM undodb.effects ORDER BY created_at")
    )
    assert (undo(dsn, failed)["status"], undo(dsn, unknown)["status"]) == ("undone", "compensating")
    world.work(dsn)
    assert (world.log, states(dsn)) == ([("open", "a"), ("close", "a")], ["cancelled", "compensated"])
    assert world.keys[1:3] == [("open", unknown)] * 2


def test_a_worker_retries_under_one_key_with_growing_waits_and_then_gives_up(world, dsn, agent):
    run(dsn, "SELECT undodb.set_policy('max_attempts', '3')")
    handle = agent(dsn).call(world.send_email, "a@example.com").action.handle
    world.failures["mail"] = [ConnectionRefusedError() for _ in range(3)]
    waits = []
    for _ in range(3):
        before = value(dsn, "SELECT now()")
        world.work(dsn)
        waits.append(value(dsn, "SELECT extract(epoch FROM due_at - %s) FROM undodb.effects", [before]))
    assert (waits[0] >= 1, waits[1] >= 2, waits[2], states(dsn)) == (True, True, None, ["failed"])
    assert value(dsn, "SELECT undodb.status() -> 'work' -> 'needs_attention'") == 1

    run(dsn, "SELECT undodb.resolve_effect(%s, 'retry')", [handle])
    world.work(dsn)
    assert (world.log, world.keys) == ([("mail", "a@example.com")], [("mail", handle)] * 4)


@pytest.mark.parametrize(
    ("outcome", "state", "sent"), [("done", "done", 0), ("cancelled", "cancelled", 0), ("retry", "done", 1)]
)
def test_an_irreversible_effect_that_was_cut_off_is_left_to_a_person(world, dsn, agent, outcome, state, sent):
    conn = agent(dsn, on_approval=lambda _: True)
    handle = conn.call(world.send_email, "a@elsewhere.test").action.handle
    world.failures["mail"] = [ConnectionResetError()]
    assert (world.work(dsn), world.work(dsn)) == ({"unknown": 1}, {})
    assert "may have gone through" in held(agent(dsn).call, world.send_email, "a@elsewhere.test").reasons[1]

    run(dsn, "SELECT undodb.resolve_effect(%s, %s)", [handle, outcome])
    world.work(dsn)
    assert (states(dsn), len(world.log)) == ([state], sent)
    with pytest.raises(undodb.Refused, match="needs no resolving"):
        run(dsn, "SELECT undodb.resolve_effect(%s, 'retry')", [handle])


def test_a_held_irreversible_call_is_tried_again_only_if_it_never_connected(world, dsn, agent):
    agent(dsn, on_approval=lambda _: True).call(world.send_email, "a@elsewhere.test")
    world.failures["mail"] = [ConnectionRefusedError(), RuntimeError("HTTP 500")]
    assert [world.work(dsn) for _ in range(3)] == [{"held": 1}, {"failed": 1}, {}]


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (ExceptionGroup("some", [KeyError(), TimeoutError()]), "unknown"),
        (HTTPError("url", 504, "late", {}, None), "unknown"),
        (HTTPError("url", 402, "declined", {}, None), "failed"),
        (KeyboardInterrupt(), "unknown"),
    ],
)
def test_only_the_calls_own_error_says_whether_it_may_have_happened(world, dsn, agent, error, state):
    world.failures["open"] = [error]
    try:
        raise TimeoutError
    except TimeoutError:
        with pytest.raises(type(error)):
            agent(dsn).call(world.open_ticket, "a")
    assert states(dsn) == [state]


def test_a_framework_neither_sees_nor_blanks_the_key_parameter(dsn, agent):
    @undodb.tool(tier="compensable", compensate=id)
    def charge(amount: int, idempotency_key: str = "") -> str:
        """Charge."""
        return idempotency_key

    wrapped = langchain_tool(charge)
    with agent(dsn).task("Charge"):
        keys = [wrapped.invoke({"amount": 1, "idempotency_key": "the model's"}), charge(1, "")]
    assert list(wrapped.args) == ["amount"]
    assert [(key,) for key in keys] == rows(dsn, "SELECT handle FROM undodb.effects ORDER BY created_at")


@pytest.mark.parametrize(
    ("value", "hold"), [("1" * 5000, 0), ("[" * 3000 + "]" * 3000, 0), ("1", 1e12)], ids=range(3)
)
def test_nobody_can_journal_what_no_worker_could_read(dsn, value, hold):
    options = json.dumps({"tier": "compensable", "hold": hold, "can_compensate": False})
    with pytest.raises(psycopg.errors.InvalidParameterValue):
        run(
            dsn, "SELECT undodb._start_effect('bot', 'x', %s, '{}', NULL, %s)", [f'{{"a": {value}}}', options]
        )


def test_one_undo_compensates_newest_first(world, dsn, agent):
    conn = agent(dsn)
    for title in "abc":
        conn.call(world.open_ticket, title)
    assert value(dsn, "SELECT undodb.undo_since('bot', '-infinity')")["status"] == "compensating"
    world.work(dsn)
    assert world.log[3:] == [("close", "c"), ("close", "b"), ("close", "a")]


def test_purge_keeps_what_is_still_to_be_done(world, dsn, agent):
    conn = agent(dsn)
    conn.call(world.open_ticket, "a")
    conn.call(undodb.tool(tier="compensable", hold=timedelta(days=30))(lambda: None))
    run(dsn, "SELECT undodb.set_policy('retention', '0')")
    assert (world.work(dsn), states(dsn)) == ({"purged": 1}, ["held"])


@pytest.fixture
def confined(dsn, new_role):
    role = new_role()
    run(dsn, "SELECT undodb.add_agent(%s)", [role])
    return as_role(dsn, role)


def test_an_agent_role_uses_tools_and_sees_only_its_own(world, dsn, confined, agent):
    other = agent(dsn).call(world.send_email, "a@example.com").action.handle
    conn = agent(confined)
    conn.undo(conn.call(world.open_ticket, "a").action.handle)
    assert undodb.Worker(confined, [world.open_ticket, world.send_email]).run_once() == {"compensated": 1}
    assert states(confined) == ["compensated"]
    with pytest.raises(undodb.UnknownHandle):
        undo(confined, other)
    with pytest.raises(undodb.Refused):
        run(confined, "SELECT undodb.resolve_effect(%s, 'done')", [other])


def test_an_agent_role_cannot_journal_its_way_round_an_approval(world, dsn, confined, agent):
    start = "SELECT undodb._start_effect('bot', 'send_email', %s, %s, NULL, %s)"
    outside, inside = (
        json.dumps({"to": to, "body": "Hello"}) for to in ("a@elsewhere.test", "a@example.com")
    )
    request = held(agent(confined).call, world.send_email, "b@elsewhere.test")
    approve_all(dsn)
    options = {"tier": "irreversible", "hold": 0, "can_compensate": False, "approval": request.id}
    with connect(confined) as raw:
        with pytest.raises(psycopg.Error, match="for another call"):
            raw.execute(start, [outside, "{}", json.dumps(options)])
        raw.execute(start, [outside, "{}", json.dumps(options | {"tier": "compensable"})])
        raw.execute(start, [inside, outside, json.dumps(options | {"tier": "compensable"})])
    world.work(dsn)
    assert (world.log, states(dsn)) == ([("mail", "a@example.com")], ["failed", "done"])
