"""A keyed read and a keyed write through the wrapper, beside bare psycopg on an untracked database."""

import random
from collections.abc import Iterator
from functools import partial
from typing import LiteralString

import undodb
from benchmarks.lab import Connection, Lab
from benchmarks.report import Row
from undodb.admin.install import install

_ROWS = 10_000
_CALLS = 500
_STATEMENTS: dict[str, tuple[LiteralString, float]] = {
    "read": ("SELECT n FROM t1 WHERE id = %s", 2.5),
    "write": ("UPDATE t1 SET n = n + 1 WHERE id = %s", 5),
}


def _database(lab: Lab, tables: int) -> str:
    conn = lab.connect(dsn := lab.database())
    for number in range(1, tables + 1):
        conn.execute(f"CREATE TABLE t{number} (id int PRIMARY KEY, n int NOT NULL DEFAULT 0)")
    conn.execute("INSERT INTO t1 SELECT generate_series(1, %s::int)", [_ROWS])
    return dsn


def _microseconds(lab: Lab, conn: Connection, query: LiteralString, keys: list[int]) -> float:
    def send() -> None:
        for key in keys:
            conn.execute(query, [key])

    return lab.cpu_milliseconds(send) * 1000 / len(keys)


def run(lab: Lab) -> Iterator[Row]:
    keys = random.Random(0).sample(range(1, _ROWS + 1), _CALLS)
    for tables in (10, lab.size(2000)):
        bare = lab.connect(_database(lab, tables))
        install(admin := lab.connect(dsn := _database(lab, tables)))
        for conn in (bare, admin):
            conn.execute("VACUUM ANALYZE")
        with undodb.connect(dsn, actor="bench", autocommit=True) as guarded:
            for kind, (query, target) in _STATEMENTS.items():
                variants = {
                    "bare": partial(_microseconds, lab, bare, query, keys),
                    "guarded": partial(_microseconds, lab, guarded, query, keys),
                }
                for warm_up in variants.values():
                    warm_up()
                times = lab.interleave(variants, 15, "µs")
                yield Row(f"keyed {kind}, {tables:,} tables: bare psycopg", times["bare"])
                yield Row(
                    f"keyed {kind}, {tables:,} tables: wrapper / bare",
                    times["guarded"] / times["bare"],
                    at_most=target,
                )
