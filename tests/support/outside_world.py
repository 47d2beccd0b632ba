"""A shop, and tools whose effects are entries in a list."""

from datetime import timedelta

import pytest

import undodb
from tests.support.harness import rows, value

SHOP = """
    CREATE TABLE orders (id int PRIMARY KEY, status text NOT NULL, total numeric NOT NULL);
    INSERT INTO orders SELECT n, 'paid', 10 * n FROM generate_series(1, 5) n;
    CREATE TABLE notes (id serial PRIMARY KEY, body text);
    CREATE TABLE visits (id int);
    INSERT INTO visits VALUES (1);
"""
NOW = timedelta()


@pytest.fixture(name="dsn")
def shop(installed):
    return installed(SHOP, exclude=("visits",))


@pytest.fixture(name="world")
def new_world():
    return World()


class World:
    """`log` has what was done, in order. `failures[name]` are errors for its next attempts to raise."""

    def __init__(self):
        self.log, self.keys, self.failures = [], [], {}

        def close_ticket(call):
            self.happen("close", call.result["title"])

        @undodb.tool(tier="compensable", compensate=close_ticket, volatile=["request_id"])
        def open_ticket(title: str, request_id: str = "") -> dict:
            """Open a ticket."""
            self.happen("open", title)
            return {"title": title, "request_id": request_id}

        @undodb.tool(
            tier=lambda to: "compensable" if to.endswith("@example.com") else "irreversible", hold=NOW
        )
        def send_email(to: str, body: str = "Hello") -> None:
            self.happen("mail", to)

        @undodb.tool(tier="irreversible", volatile="request_id")
        def wire_money(amount: int, request_id: str = "") -> str:
            self.happen("wire", amount)
            return f"sent {amount}{request_id}"

        self.open_ticket, self.send_email, self.wire_money = open_ticket, send_email, wire_money

    def happen(self, what, detail):
        self.keys.append((what, undodb.current_call().idempotency_key))
        if self.failures.get(what):
            raise self.failures[what].pop(0)
        self.log.append((what, detail))

    def work(self, dsn):
        """Run a worker until nothing is due, as if each backoff had passed."""
        rows(
            dsn, "UPDATE undodb.tool_calls SET due_at = now() WHERE due_at IS NOT NULL AND error IS NOT NULL"
        )
        return undodb.Worker(dsn, [self.open_ticket, self.send_email, self.wire_money]).run_once()


def states(dsn):
    return [state for (state,) in rows(dsn, "SELECT state FROM undodb.effects ORDER BY created_at")]


def task_state(dsn, handle):
    return value(dsn, "SELECT state FROM undodb.tasks WHERE handle = %s", [handle])


def approve_all(dsn):
    assert rows(dsn, "SELECT undodb.approve(id) FROM undodb.requests WHERE status = 'pending'")
