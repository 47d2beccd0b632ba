"""The shop's application. What it commits in the damaged database, it then does in the twin as well."""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psycopg

from benchmarks.lab import Connection

Values = dict[str, Any]

_BEGIN = """SELECT set_config('shop.tick', %(tick)s::text, true),
                   set_config('shop.tenant', %(tenant)s::text, true)"""


@dataclass(frozen=True)
class Request:
    """One transaction. It is turned away, with nothing written, if a statement fails or finds no row."""

    weight: int
    statements: Sequence[str]
    looks_up: str | None = None
    """A query that gives the row to work on, which the statements know as `found`."""


def _set(table: str, column: str, value: str, key: str) -> list[str]:
    """As an ORM does, it writes a column only to change it."""
    return [
        f"UPDATE {table} SET {column} = {value} WHERE id = %({key})s AND {column} IS DISTINCT FROM {value}"
    ]


REQUESTS = {
    "buy": Request(
        8,
        [
            """UPDATE accounts SET balance = balance - %(amount)s
               WHERE id = %(account)s AND deleted_at IS NULL""",
            "UPDATE products SET stock = stock - 1 WHERE id = %(product)s",
            "INSERT INTO orders (id, account, placed_at) VALUES (%(tick)s, %(account)s, shop_time())",
            "INSERT INTO order_lines VALUES (%(tick)s, %(tick)s, %(product)s, 1, %(amount)s)",
            "INSERT INTO ledger VALUES (%(tick)s, 2030, %(amount)s)",
            "INSERT INTO jobs (id, kind) VALUES (%(tick)s, 'receipt')",
        ],
    ),
    "top up": Request(2, ["UPDATE accounts SET balance = balance + 20 WHERE id = %(account)s"]),
    "change plan": Request(1, _set("accounts", "plan", "%(plan)s", "account")),
    "change email": Request(1, _set("accounts", "email", "%(text)s || '@example.com'", "account")),
    "change phone": Request(1, _set("accounts", "phone", "%(text)s", "account")),
    "change theme": Request(1, _set("accounts", "settings", 'settings || \'{"theme": "dark"}\'', "account")),
    "sign up": Request(
        1,
        [
            """INSERT INTO accounts (id, tenant, name, email, phone, balance)
               VALUES (%(tick)s, %(tenant)s, %(text)s, %(text)s || '@example.org', %(text)s, 0)"""
        ],
    ),
    "restock": Request(2, ["UPDATE products SET stock = stock + 10 WHERE id = %(product)s"]),
    "reprice": Request(1, _set("products", "price", "%(amount)s", "product")),
    "ship": Request(3, ["UPDATE orders SET status = 'shipped' WHERE id = %(order)s AND status = 'paid'"]),
    "redirect": Request(1, _set("orders", "address", "%(text)s", "order")),
    "review": Request(2, ["INSERT INTO reviews VALUES (%(tick)s, %(product)s, 4, %(text)s)"]),
    "withdraw review": Request(1, ["DELETE FROM reviews WHERE id = %(order)s"]),
    "run job": Request(
        5,
        ["UPDATE jobs SET state = 'done', attempts = attempts + 1 WHERE id = %(found)s AND state = 'queued'"],
        looks_up="SELECT id FROM jobs WHERE state = 'queued' ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED",
    ),
}


class Application:
    def __init__(self, damaged: Connection, twin: Connection, seed: int) -> None:
        self.committed = 0
        self._damaged, self._twin = damaged, twin
        self._chance = random.Random(seed)
        self._tick = 1000

    def serve(self, requests: Mapping[str, Request] = REQUESTS) -> None:
        [request] = self._chance.choices(list(requests.values()), [each.weight for each in requests.values()])
        values = self._draw()
        if _commits(self._damaged, request, values):
            self.committed += 1
            _commits(self._twin, request, values)

    def _draw(self) -> Values:
        self._tick += 1
        account = self._chance.randint(1, 100)
        return {
            "tick": self._tick,
            "account": account,
            "tenant": account % 2,
            "product": self._chance.randint(1, 40),
            "order": self._chance.randint(1, 200),
            "amount": self._chance.randint(5, 30),
            "plan": self._chance.choice(["free", "pro", "team"]),
            "text": f"new-{self._tick}",
        }


def _commits(conn: Connection, request: Request, values: Values) -> bool:
    """The row that is looked up goes into `values`, so that the twin works on the same one."""
    with suppress(psycopg.Error, LookupError), conn.transaction():
        conn.execute(
            _BEGIN,
            values,
        )
        if request.looks_up and "found" not in values:
            values["found"] = conn.execute(request.looks_up).fetchall()[0][0]
        for statement in request.statements:
            if not conn.execute(statement, values).rowcount:
                raise LookupError(statement)
        return True
    return False
