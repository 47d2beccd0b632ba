"""The row cases of one server, with their tables sharded, against a twin cluster that has no undodb.

A case is skipped where the twin shows that Citus itself will not take it.
"""

import psycopg
import pytest
from pglast import split

from tests.cluster.support import copies, wipe, wipeable
from tests.sql.revert.rows import test_undo_cases, test_undo_schemas
from tests.support.harness import act, rows, run, snapshot, undo
from tests.support.sessions import sessions
from undodb import errors

_TABLES = """
    SELECT oid::regclass::text,
      (SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum = coalesce((
      SELECT conkey[1] FROM pg_constraint WHERE conrelid = c.oid AND contype IN ('f', 'p')
      ORDER BY contype LIMIT 1), 1))
    FROM pg_class c WHERE relnamespace::regnamespace::text !~ '^(pg_|information_schema|undodb|columnar)'
      AND relkind IN ('r', 'p') AND NOT relispartition ORDER BY oid
"""
_REFERENCE_TABLES = "SELECT logicalrelid::text FROM pg_dist_partition WHERE repmodel = 't'"
# Each case takes the first of these that Citus allows.
WAYS = (
    "SELECT create_distributed_table(%(table)s, %(column)s)",
    "SELECT create_reference_table(%(table)s)",
    "SELECT citus_add_local_table_to_metadata(%(table)s, true)",
)
CASES = test_undo_cases.CASES | test_undo_schemas.CASES
del CASES["not-null-domain-and-dropped-column"]  # Citus 13.2 itself crashes on it.
del CASES["named-object-dropped-later"]  # Citus copies a regclass to its workers as a bare number.
# The cases that one server undoes and a cluster refuses, with words of the refusal.
REFUSED = {
    "foreign-partition": "not being recorded",
    "old-rows-under-a-check-that-is-not-valid": "constraint positive",
}
# Its conflict on one server is about dropping a foreign key, and a cluster drops none.
EXACT = ("swap-under-a-key-that-is-switched-off",)


@pytest.fixture(scope="session")
def twin(cluster, shared):
    dsn = wipeable(cluster, "twin")
    run(dsn, "ALTER DATABASE twin SET citus.enable_unsafe_triggers = on")
    return dsn


def statements(case, part):
    """Citus passes a whole message on to its workers, so each statement needs its own."""
    return split(case.get(part, "").replace("@ann", "app").replace("@bob", "keeper"))


def run_part(dsn, case, part):
    with sessions.borrow(dsn) as conn:
        for statement in statements(case, part):
            conn.execute(statement)


def build(dsn, case, way):
    run_part(dsn, case, "setup")
    with sessions.borrow(dsn) as conn:
        for table, column in conn.execute(_TABLES).fetchall():
            conn.execute(way, {"table": table, "column": column})
    run_part(dsn, case, "first")


def way_that_citus_allows(twin, case):
    for way in WAYS:
        wipe(twin)
        try:
            build(twin, case, way)
            with sessions.borrow(twin) as conn, conn.transaction(force_rollback=True):
                for statement in statements(case, "action") + statements(case, "later"):
                    conn.execute(statement)
        except psycopg.Error as error:
            if not error.sqlstate:  # A lost connection is no objection.
                raise
            objection = error.diag.message_primary
        else:
            return way
    return pytest.skip(f"Citus: {objection}")


@pytest.mark.parametrize("name", CASES)
def test_case(name, twin, shared):
    case, dsn = CASES[name], shared
    if case.get("since", 0) * 10000 > int(rows(dsn, "SHOW server_version_num")[0][0]):
        pytest.skip(f"needs Postgres {case['since']}")
    build(wipe(dsn), case, way_that_citus_allows(twin, case))
    with sessions.borrow(dsn) as conn, conn.transaction():
        for statement in statements(case, "action"):
            conn.execute(statement)
        [(handle,)] = conn.execute("SELECT undodb.current_handle()")
    run_part(dsn, case, "later")
    before = snapshot(dsn)

    try:
        result = undo(dsn, handle)
    except errors.Error as error:
        result = error

    is_conflict = ("conflict" in case and name not in EXACT) or case.get("expect") == "conflict"
    if isinstance(result, errors.Error):
        assert snapshot(dsn) == before
        if name in REFUSED:
            assert REFUSED[name] in str(result)
        else:
            assert case.get("expect") == "exact or refused" or (is_conflict and result.sqlstate == "UD001"), (
                result
            )
        return
    assert (result["status"], is_conflict, name in REFUSED) == ("undone", False, False)
    run_part(twin, case, "later")
    assert snapshot(dsn) == snapshot(twin)
    for (table,) in rows(dsn, _REFERENCE_TABLES):
        assert len(set(copies(dsn, table))) == 1
    redo = undo(dsn, result["handle"])
    assert snapshot(dsn) == before
    undo(dsn, redo["handle"])
    run_part(dsn, case, "then")


def test_every_type_comes_back(empty):
    types = test_undo_schemas.TYPES
    columns = ", ".join(f"c{n} {kind}" for n, kind in enumerate(types))
    run_part(empty, {"setup": f"{test_undo_schemas.USER_TYPES}; CREATE TABLE t (id int, {columns})"}, "setup")
    run(empty, "SELECT create_reference_table('probe')")
    run(empty, "SELECT create_distributed_table('t', 'id')")
    for n in range(max(map(len, types.values())) + 1):
        values = [samples[n] if n < len(samples) else None for samples in types.values()]
        run(empty, f"INSERT INTO t VALUES (%s{', %s' * len(values)})", [n, *values])
    before = snapshot(empty)
    for action in (f"UPDATE t SET {', '.join(f'c{n} = NULL' for n in range(len(types)))}", "DELETE FROM t"):
        assert undo(empty, act(empty, action))["status"] == "undone"
        assert snapshot(empty) == before
