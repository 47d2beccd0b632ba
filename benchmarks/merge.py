"""Merging 100,000 rows after later writes, beside the untracked update."""

from collections.abc import Iterator

from benchmarks import memory
from benchmarks.lab import Lab, ask
from benchmarks.report import Figure, Row
from undodb.admin.install import install

_TABLE = """
    CREATE TABLE account (id int PRIMARY KEY, plan text, purchases int, name text, updated_at timestamptz);
    INSERT INTO account SELECT n, 'pro', 0, 'Customer ' || n, now() FROM generate_series(1, {rows}) n
"""
_MISTAKE = "UPDATE account SET plan = 'free', updated_at = now()"
_LATER = "UPDATE account SET purchases = purchases + 1, updated_at = now() WHERE id %% %s = 0"


def run(lab: Lab) -> Iterator[Row]:
    rows = lab.size(100_000)
    untracked, tracked = lab.database(), lab.database()
    for dsn in (untracked, tracked):
        lab.connect(dsn).execute(_TABLE.format(rows=rows).encode())
    install(lab.connect(tracked))
    peaks: list[float] = []

    def update() -> float:
        with lab.connect(untracked) as conn:
            conn.execute("VACUUM ANALYZE account")
            return lab.cost(conn, _MISTAKE)

    def merge(every: int) -> float:
        with lab.connect(tracked) as conn:
            with conn.transaction():
                conn.execute(_MISTAKE)
                handle = ask(conn, "SELECT undodb.current_handle()")
            conn.execute(_LATER, [every])
            conn.execute("VACUUM ANALYZE account")
        # A new backend, since one keeps the memory that it has once used.
        with lab.connect(tracked) as conn, memory.sampling(conn.info.backend_pid) as megabytes:
            taken = lab.cost(conn, "SELECT undodb.undo(%s::text, 'merge')", handle)
        peaks.extend(megabytes)
        return taken

    times = lab.interleave({"update": update, "some": lambda: merge(10), "all": lambda: merge(1)}, 3, "ms")
    for name, share in (("some", "a tenth"), ("all", "all")):
        title = f"merge of {rows:,} rows, {share} changed since / untracked update"
        yield Row(title, times[name] / times["update"], at_most=10)
    yield Row("the same: peak private memory", Figure([max(peaks)], "MB") if peaks else None, at_most=150)
