"""A tool's check against the database."""

from datetime import timedelta

import pytest

import undodb
from tests.support.harness import rows, run, snapshot, value
from tests.support.outside_world import shop, states  # noqa: F401

MATCHES = {"the amount is the order's total": "SELECT total = %(amount)s FROM orders WHERE id = %(order)s"}


def refunding(sent, check=MATCHES, **options):
    @undodb.tool(**{"tier": "compensable", "hold": timedelta()} | options, check=check)
    def refund(order, amount):
        sent.append((order, amount))

    return refund


@pytest.mark.parametrize("staged", [False, True])
def test_it_runs_before_the_call_and_again_before_it_is_sent(dsn, either, staged):
    sent, conn = [], either(dsn)
    refund = refunding(sent)
    with conn.task("Refund", staged=staged) as task:
        for wrong in [(1, 11), (99, 10), (1, None), (1, "1'; --")]:
            with pytest.raises(undodb.Refused, match="the amount is the order's total"):
                conn.call(refund, *wrong)
        conn.execute("UPDATE orders SET total = 7.5 WHERE id = 1")
        conn.call(refund, 1, 7.5)
        conn.call(refund, 2, 20)
    run(dsn, "UPDATE orders SET total = 0 WHERE id = 2")
    assert undodb.Worker(dsn, [refund]).run_once() == {"done": 1, "failed": 1}
    assert (sent, states(dsn)) == ([(1, 7.5)], ["done", "failed"])
    [(state, [remains])] = rows(
        dsn, "SELECT state, remaining FROM undodb.tasks WHERE handle = %s", [task.handle]
    )
    assert (state, "its check does not hold" in remains) == ("needs_attention", True)


def test_a_call_that_may_have_gone_through_is_carried_through(dsn, agent):
    sent = []
    refund = refunding(sent)
    agent(dsn).call(refund, 1, 10)
    run(dsn, "UPDATE undodb.tool_calls SET state = 'running'; UPDATE orders SET total = 0")
    assert (undodb.Worker(dsn, [refund]).run_once(), sent) == ({"done": 1}, [(1, 10)])


def test_nobody_is_asked_about_a_call_that_fails_it(dsn, agent):
    with pytest.raises(undodb.Refused, match="does not hold"):
        agent(dsn).call(refunding([], tier="irreversible", hold=None), 1, 11)
    assert value(dsn, "SELECT count(*) FROM undodb.requests") == 0


def test_it_cannot_write_and_must_give_one_boolean(dsn, agent):
    before, conn = snapshot(dsn), agent(dsn)
    for check, why in [
        ("DELETE FROM orders RETURNING true", "read-only"),
        ("SELECT 't'", "one boolean"),
        ("SELECT true FROM orders", "one boolean"),
        ("SELECT 'a%%' LIKE %(amount)s OR 1 = ANY (%(order)s)", "does not hold"),
    ]:
        with pytest.raises(undodb.Refused, match=why):
            conn.call(refunding([], check), [2, 3], "b")
    assert snapshot(dsn) == before
    for wrong in (print, "", {"it holds": None}, "SELECT %s"):
        with pytest.raises(ValueError, match="cannot be a tool"):
            refunding([], wrong)
