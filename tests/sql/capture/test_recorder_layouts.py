"""The recorder's cached plans notice schema changes, and what it cannot see is marked irreversible."""

import psycopg
import pytest

from tests.support.harness import act, as_role, connect, prepare, rows, run, snapshot, undo, value
from tests.support.recorders import RECORDER

SETUP = """
    CREATE TYPE mood AS ENUM ('sad', 'ok');
    CREATE TYPE pair AS (a int);
    CREATE TABLE t (id int PRIMARY KEY, v text, spare int);
    CREATE TABLE typed (id int PRIMARY KEY, moods mood[], p pair);
    CREATE TABLE felt AS SELECT generate_series(1, 2) AS id, 'ok'::mood AS m;
    INSERT INTO t VALUES (1, 'a'), (2, 'b');
    INSERT INTO typed VALUES (1, '{sad}', ROW(1)), (2, NULL, NULL);
"""

# A table, a change, and text that the table's layout holds only afterwards.
CHANGES = [
    ("t", "ALTER TABLE t ADD added int", "added"),
    ("t", "ALTER TABLE t RENAME v TO renamed", "renamed"),
    ("t", "ALTER TABLE t ALTER spare TYPE bigint", "bigint"),
    ("t", "ALTER TABLE t DROP added, ADD again int", "again"),
    ("felt", "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'", "fine"),
    ("felt", "ALTER TYPE mood ADD VALUE 'cross'", "cross"),
    ("typed", "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'", "blue"),
    ("typed", "ALTER TYPE mood ADD VALUE 'glad'", "glad"),
    ("typed", "ALTER TYPE pair ADD ATTRIBUTE extra int", "extra"),
    ("typed", "ALTER TABLE typed RENAME TO moved", "public.moved"),
]


@pytest.fixture(params=["superuser", "owner"])
def dsn(request, installed_in_place):
    """An owner has no event triggers, so there the writer is the first to see a new layout."""
    return installed_in_place(SETUP, by_owner=request.param == "owner")


def latest_layout(dsn):
    query = """SELECT l.table_name || l.columns FROM undodb.changes c
               LEFT JOIN undodb.layouts l ON l.id = c.layout ORDER BY c.id DESC LIMIT 1"""
    return value(dsn, query)


@pytest.mark.parametrize(
    ("by", "condition"), [("writer", "id = 1"), ("other", "id = 1"), ("other", "true")], ids=str
)
def test_a_cached_plan_notices(dsn, by, condition):
    with connect(dsn) as writer, connect(dsn) as other:
        for table, change, evidence in CHANGES:
            write = f"UPDATE {table} SET id = id WHERE {condition}"
            writer.execute(write)
            assert evidence not in latest_layout(dsn)
            (writer if by == "writer" else other).execute(change)
            for _ in range(2):
                writer.execute(write.replace("typed", "moved") if "moved" in change else write)
                assert evidence in latest_layout(dsn), change


def test_a_plan_does_not_keep_a_layout_that_was_rolled_back(dsn):
    with connect(dsn) as conn:
        conn.execute("ALTER TABLE t ADD added int")
        conn.execute("BEGIN; INSERT INTO t VALUES (3); UPDATE t SET v = 'x' WHERE id = 1; ROLLBACK")
        conn.execute("UPDATE t SET v = 'y' WHERE id = 1")
    assert "added" in latest_layout(dsn)


def test_a_plan_notices_a_new_column_that_depends_on_settings(dsn):
    with connect(dsn) as conn:
        conn.execute("SET DateStyle = German; UPDATE t SET id = 1 WHERE id = 1")
        run(dsn, "ALTER TABLE t ADD day date DEFAULT '2024-02-03'")
        conn.execute("UPDATE t SET id = 1 WHERE id = 1")
    assert value(dsn, "SELECT after FROM undodb.changes ORDER BY id DESC LIMIT 1") == ["(1,a,,2024-02-03)"]


def test_a_plan_made_before_its_layout_was_stored_does_not_stay_slow(new_database):
    copy = new_database(template=prepare(new_database(), SETUP))  # A copy's tables need new layouts.
    with connect(copy) as conn:
        for _ in range(1 if RECORDER == "sql" else 2):  # The C recorder asks once more, after the commit.
            conn.execute("UPDATE t SET v = 'x' WHERE id = 1")
        conn.execute("BEGIN; SET track_functions = pl; UPDATE t SET v = 'y' WHERE id = 1")
        called = {name for (name,) in conn.execute("SELECT funcname FROM pg_stat_xact_user_functions")}
    assert ("_record_update" in called) == (RECORDER == "sql")
    assert "_signature" not in called


def assert_irreversible(dsn, reason):
    query = "SELECT handle, tier, undo_until, reasons FROM undodb.history ORDER BY created_at DESC LIMIT 1"
    [(handle, tier, undo_until, reasons)] = rows(dsn, query)
    assert (tier, undo_until) == ("irreversible", None)
    assert reason in " ".join(reasons)
    with pytest.raises(psycopg.DatabaseError) as refusal:
        undo(dsn, handle)
    assert refusal.value.sqlstate == "UD007"


@pytest.mark.parametrize(
    ("first", "write", "reason"),
    [
        ("", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; TRUNCATE t", "above READ COMMITTED"),
        ("ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", "TRUNCATE t", "row security"),
        (
            "CREATE TABLE heir (extra int) INHERITS (t); INSERT INTO heir VALUES (9, '', 0, 1)",
            "DELETE FROM t WHERE id = 9",
            "inheritance children",
        ),
        (
            "CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE); INSERT INTO child VALUES (1)",
            "DELETE FROM t WHERE id = 1",
            "child, which is not recorded",
        ),
    ],
    ids=["truncate-snapshot", "truncate-row-security", "heirs", "cascade"],
)
def test_a_blind_spot_is_marked(installed_in_place, first, write, reason):
    dsn = installed_in_place(SETUP, by_owner=True)
    with connect(dsn) as conn:
        conn.execute("INSERT INTO t VALUES (3); DELETE FROM t WHERE id = 3")  # so that a plan is cached
        run(dsn, first)
        conn.execute(f"BEGIN; {write}; COMMIT")
    assert_irreversible(dsn, reason)


def test_a_former_heir_that_becomes_a_partition_is_marked(new_database, new_role):
    owner = new_role()
    dsn = prepare(
        as_role(new_database(owner), owner),
        """CREATE TABLE base (n int); CREATE TABLE heir () INHERITS (base); INSERT INTO heir VALUES (1);
           CREATE TABLE parted (n int) PARTITION BY LIST (n)""",
    )
    run(dsn, "ALTER TABLE heir NO INHERIT base; ALTER TABLE parted ATTACH PARTITION heir DEFAULT")
    run(dsn, "DELETE FROM parted")
    assert_irreversible(dsn, "has become a partition")


TRUNCATE_TRIGGERS = """
    CREATE TABLE t AS SELECT 1 AS n;
    CREATE TABLE log (n int) PARTITION BY LIST (n); CREATE TABLE log_rest PARTITION OF log DEFAULT;
    INSERT INTO log VALUES (1);
    CREATE FUNCTION obey() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN EXECUTE TG_ARGV[0]; RETURN NULL; END';
    CREATE TRIGGER z BEFORE TRUNCATE ON t EXECUTE FUNCTION obey('{}');
    CREATE TRIGGER reseed AFTER TRUNCATE ON t EXECUTE FUNCTION obey('INSERT INTO t VALUES (5)');
"""


@pytest.mark.parametrize(
    ("write", "tables"),
    [("INSERT INTO log VALUES (2)", "log, t"), ("DELETE FROM log_rest", "log, t"), ("DELETE FROM t", "t")],
)
def test_a_write_between_the_reading_and_the_truncating_is_marked(installed_in_place, write, tables):
    dsn = installed_in_place(TRUNCATE_TRIGGERS.format(write))
    run(dsn, f"TRUNCATE {tables}")
    assert_irreversible(dsn, "while it was being truncated")


@pytest.mark.parametrize("tables", ["t", "t, log"])
def test_other_writes_of_truncate_triggers_are_undone(installed_in_place, tables):
    dsn = installed_in_place(TRUNCATE_TRIGGERS.format("INSERT INTO log VALUES (2)"))
    before = snapshot(dsn)
    undo(dsn, act(dsn, f"TRUNCATE {tables}; INSERT INTO t VALUES (6)"))
    assert snapshot(dsn) == before


def test_a_cascade_from_a_partitioned_table_is_marked(dsn):
    prepare(
        dsn,
        """CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id);
           CREATE TABLE part PARTITION OF parted DEFAULT;
           CREATE TABLE child (id int REFERENCES part ON DELETE CASCADE);
           INSERT INTO parted VALUES (1); INSERT INTO child VALUES (1)""",
        exclude=["public.child"],
    )
    run(dsn, "DELETE FROM parted")
    assert_irreversible(dsn, "child, which is not recorded")


def test_columns_that_changed_after_the_snapshot_are_marked(dsn):
    with connect(dsn) as conn:
        conn.execute("UPDATE t SET v = 'x' WHERE id = 1")
        conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        run(dsn, "ALTER TABLE t ADD added int")
        conn.execute("UPDATE t SET v = 'y' WHERE id = 1; COMMIT")
    assert_irreversible(dsn, "changed after this transaction began")


def test_a_row_too_large_for_text_is_written_and_marked(installed_in_place):
    # Each level of nesting doubles the quotes, so a small value prints as more than the 256 MB that is kept.
    types = "".join(f"CREATE TYPE n{n + 1} AS (v n{n});" for n in range(17))
    dsn = installed_in_place(f"CREATE DOMAIN n0 AS text; {types} CREATE TABLE t (v n17)")
    nested = "repeat('\"', 1100)"
    for n in range(17):
        nested = f"ROW({nested})::n{n + 1}"
    act(dsn, f"INSERT INTO t VALUES ({nested})")
    assert value(dsn, "SELECT count(*) FROM t") == 1
    assert_irreversible(dsn, "too large to record")
