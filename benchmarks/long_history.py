"""A one-row undo with 1,000,000 actions in the history, beside one with none."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.lab import Connection, Lab, ask
from benchmarks.recorders import UNDODB, databases
from benchmarks.report import Row

_WRITE = "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = 1"

# Copies of one real action, since a million real transactions would take minutes.
COPIES = """
    WITH copies AS (
      INSERT INTO undodb.actions (id, created_at, undo_until, transaction, ordinal, counts_rows,
                                  is_agent_role, actor, db_user, statement)
      SELECT a.id - n, a.created_at - n * interval '0.1 s', a.undo_until, gen_random_uuid(), 1, false, false,
             a.actor, a.db_user, a.statement
      FROM undodb.actions a, generate_series(%s::int, 1, -1) n
      RETURNING id)
"""
MULTIPLY = f"""{COPIES}
    INSERT INTO undodb.changes (action, id, layout, rows, op, before, after)
    SELECT copies.id, c.id - (c.action - copies.id), c.layout, c.rows, c.op, c.before, c.after
    FROM copies, undodb.changes c
"""


def _write_and_undo(lab: Lab, conn: Connection) -> float:
    with conn.transaction():
        conn.execute(_WRITE)
        handle = ask(conn, "SELECT undodb.current_handle()")
    return lab.cost(conn, "SELECT undodb.undo(%s::text)", handle)


def _typical_undo(lab: Lab, conn: Connection) -> float:
    return statistics.median(_write_and_undo(lab, conn) for _ in range(5))


def run(lab: Lab) -> Iterator[Row]:
    actions = lab.size(1_000_000)
    empty, long = (lab.connect(databases(lab, 1, UNDODB)[UNDODB]) for _ in range(2))
    long.execute(_WRITE)
    long.execute(MULTIPLY, [actions])
    for conn in (empty, long):
        conn.execute("VACUUM ANALYZE")
        _typical_undo(lab, conn)
    times = lab.interleave(
        {"empty": partial(_typical_undo, lab, empty), "long": partial(_typical_undo, lab, long)}, 15, "ms"
    )
    yield Row("one-row undo: empty history", times["empty"])
    yield Row(
        f"one-row undo: {actions:,} actions / empty history", times["long"] / times["empty"], at_most=1.5
    )
