"""Reading the past: a table of 1,000,000 rows as it was, and one row's versions among 1,000,000 actions."""

import statistics
from collections.abc import Iterator
from functools import partial

from psycopg import sql

from benchmarks.lab import Connection, Lab, ask
from benchmarks.long_history import COPIES
from benchmarks.recorders import UNDODB, databases
from benchmarks.report import Figure, Row

_VERSIONS = """SELECT * FROM undodb.row_versions('pgbench_accounts', '{"aid": 1}')"""
_SCANS = {"every row fetched": "SELECT * FROM {}", "summed": "SELECT sum(abalance) FROM {}"}
# Postgres stores all that such a function returns before the query reads any of it.
_PASS_THROUGH = """CREATE FUNCTION pg_temp.accounts() RETURNS SETOF pgbench_accounts LANGUAGE plpgsql STABLE
                   AS 'BEGIN RETURN QUERY SELECT * FROM pgbench_accounts; END'"""

# Each copy is on another account.
_MULTIPLY = f"""{COPIES}
    INSERT INTO undodb.changes (action, id, layout, rows, op, before, after)
    SELECT copies.id, c.id - n * 100000000, c.layout, c.rows, c.op,
           ARRAY['(' || n + 1 || substr(c.before[1], 3)], ARRAY['(' || n + 1 || substr(c.after[1], 3)]
    FROM copies, undodb.changes c, LATERAL (SELECT c.action - copies.id) back (n)
"""


def _as_of(lab: Lab) -> Iterator[Row]:
    scale = lab.size(10)
    conn = lab.connect(databases(lab, scale, UNDODB)[UNDODB])
    past = sql.SQL("undodb.as_of(NULL::pgbench_accounts, {})").format(ask(conn, "SELECT clock_timestamp()"))
    for batch in range(100):
        conn.execute("UPDATE pgbench_accounts SET abalance = 1 WHERE aid = ANY (%s)",
                     [list(range(batch * 100 + 1, scale * 100_000, 10_000))])  # fmt: skip
    conn.execute("VACUUM ANALYZE")
    if conn.execute(sql.SQL("SELECT count(*), sum(abalance) FROM {}").format(past)).fetchone() != (
        scale * 100_000,
        0,
    ):
        raise AssertionError("as_of did not give the table as it was.")
    conn.execute(_PASS_THROUGH)
    sources = {"plain": sql.SQL("pgbench_accounts"), "as_of": past, "floor": sql.SQL("pg_temp.accounts()")}
    for scan, query in _SCANS.items():
        variants = {
            name: partial(lab.cost, conn, sql.SQL(query).format(source)) for name, source in sources.items()
        }
        times = lab.interleave(variants, 5, "ms")
        title = f"{scale * 100_000:,} rows, 1% changed, {scan}"
        yield Row(f"{title}: plain scan", times["plain"])
        yield Row(f"{title}: as_of / plain scan", times["as_of"] / times["plain"], at_most=3)
        yield Row(f"{title}: any PL/pgSQL function / plain scan", times["floor"] / times["plain"])


def _history_of(lab: Lab, actions: int) -> tuple[Connection, float]:
    """Also returns the seconds of the first search, which builds the index when no worker has."""
    conn = lab.connect(databases(lab, 1, UNDODB)[UNDODB])
    conn.execute("UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = 1")
    conn.execute(_MULTIPLY, [actions])
    conn.execute("VACUUM ANALYZE")
    first = lab.cost(conn, _VERSIONS) / 1000
    if len(conn.execute(_VERSIONS.replace("1}", "500}")).fetchall()) != 1:
        raise AssertionError("The index missed a row's version.")
    return conn, first


def _typical_search(lab: Lab, conn: Connection) -> float:
    return statistics.median(lab.cost(conn, _VERSIONS) for _ in range(5))


def _versions(lab: Lab) -> Iterator[Row]:
    few, many = lab.size(10_000), lab.size(1_000_000)
    (short, _), (long, first) = _history_of(lab, few), _history_of(lab, many)
    times = lab.interleave(
        {"few": partial(_typical_search, lab, short), "many": partial(_typical_search, lab, long)}, 9, "ms"
    )
    yield Row(f"one row's versions: {few:,} actions", times["few"])
    yield Row(f"one row's versions: {many:,} actions / {few:,}", times["many"] / times["few"], at_most=10)
    yield Row(f"one row's versions: indexing {many:,} actions, once", Figure([first], "s"))


def run(lab: Lab) -> Iterator[Row]:
    yield from _as_of(lab)
    yield from _versions(lab)
