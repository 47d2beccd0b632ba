"""One UPDATE of 100,000 rows: its time, its undo and its history."""

from collections.abc import Iterator
from functools import partial

from benchmarks.lab import Connection, Lab, ask
from benchmarks.recorders import NATIVE, PEERS, TABLE_LOG, UNDODB, UNTRACKED, databases, stored_bytes
from benchmarks.report import Figure, Row

UNDO = "undo"


def update(lab: Lab, conn: Connection, rows: int) -> float:
    """Update this many accounts, and return the milliseconds that it took."""
    conn.execute("VACUUM ANALYZE pgbench_accounts")
    return lab.cost(conn, "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid <= %s", rows)


def undo_latest(lab: Lab, conn: Connection, rows: int) -> float:
    """Undo the only update that is in effect, and return the milliseconds that it took."""
    handle = ask(conn, "SELECT handle FROM undodb.history ORDER BY created_at DESC LIMIT 1")
    conn.execute("VACUUM pgbench_accounts")
    elapsed = lab.cost(conn, "SELECT undodb.undo(%s::text)", handle)
    if left := ask(conn, "SELECT count(*) FROM pgbench_accounts WHERE abalance <> 0"):
        raise AssertionError(f"The undo left {left} of {rows} rows changed.")
    return elapsed


def _update_and_undo(lab: Lab, conn: Connection, rows: int) -> float:
    update(lab, conn, rows)
    return undo_latest(lab, conn, rows)


def _history_megabytes(lab: Lab, conn: Connection, rows: int) -> Figure:
    before = stored_bytes(conn)
    update(lab, conn, rows)
    return Figure([(stored_bytes(conn) - before) / 1e6], "MB")


def run(lab: Lab) -> Iterator[Row]:
    rows = lab.size(100_000)
    conns = {
        name: lab.connect(dsn) for name, dsn in databases(lab, 1, UNTRACKED, UNDODB, NATIVE, *PEERS).items()
    }
    sizes = {name: _history_megabytes(lab, conn, rows) for name, conn in conns.items()}
    undoer = lab.connect(databases(lab, 1, UNDODB)[UNDODB])
    _update_and_undo(lab, undoer, rows)  # Like the others, it has made its plans before the first round.
    variants = {name: partial(update, lab, conn, rows) for name, conn in conns.items()}
    variants[UNDO] = partial(_update_and_undo, lab, undoer, rows)
    times = lab.interleave(variants, 15, "ms", fewer={UNDO: 5, **dict.fromkeys(PEERS, 1)})

    title = f"UPDATE of {rows:,} rows"
    yield Row(f"{title}: untracked", times[UNTRACKED])
    for name in (UNDODB, NATIVE, *PEERS):
        factor = times[name] / times[UNTRACKED] if name in times else None
        yield Row(f"{title}: {name} / untracked", factor, at_most=1.4 if name == NATIVE else None)
    yield Row(f"{title}: its undo / the untracked UPDATE", times[UNDO] / times[UNTRACKED], at_most=7)
    for name in (UNDODB, NATIVE, *PEERS):
        yield Row(f"{title}: history on disk, {name}", sizes.get(name))
    share = sizes[UNDODB] / sizes[TABLE_LOG] if TABLE_LOG in sizes else None
    yield Row(f"{title}: history on disk, undodb / table_log", share, at_most=0.2)
