"""Inserts, updates and deletes have a recorder each, and all three must take every way through it alike."""

import psycopg
import pytest

from tests.support.harness import as_role, connect, rows, run, snapshot, undo, value

# Row 4 is too long for a batch, and row 5 even for the one-row way.
SETUP = """
    CREATE TYPE pair AS (a int, b text);
    CREATE TABLE source (id int, v text);
    INSERT INTO source VALUES (1, 'a'), (2, 'b'), (3, 'c'), (4, repeat('d', 3000)), (5, repeat('e', 1000001));
    CREATE TABLE t AS TABLE source;
    CREATE TABLE opening (p pair);
    CREATE TABLE named (id int);
"""
WRITES = {
    "insert": "INSERT INTO t SELECT id + 10, v FROM source WHERE {}",
    "update": "UPDATE t SET id = id + 10 WHERE {}",
    "delete": "DELETE FROM t WHERE {}",
}
COUNTS = {"false": 0, "id = 1": 1, "id <= 3": 3, "id <= 4": 4, "id = 5": 1}
OPEN = "INSERT INTO opening DEFAULT VALUES"
OPENINGS = {
    "first": "SELECT",
    "later": OPEN,
    "watched": f"SELECT undodb.begin_action(); {OPEN}",
    "cleared": f"{OPEN}; RESET ALL",
    "spoiled": f"{OPEN}; SET LOCAL undodb.action = 'junk'",
    "misled": f"{OPEN}; SET LOCAL undodb.action = '(0,1)'",
}
NAMES = {
    "regclass": "public.t",
    "regcollation": "ucs_basic",
    "regconfig": "simple",
    "regdictionary": "simple",
    "regnamespace": "public",
    "regoper": "public.###",
    "regoperator": "public.###(integer,integer)",
    "regproc": "now",
    "regprocedure": "now()",
    "regrole": "postgres",
    "regtype": "public.pair",
}

each_op = pytest.mark.parametrize("op", WRITES)


@pytest.fixture
def dsn(installed):
    return installed(SETUP)


@each_op
def test_every_way_stores_the_same_images(dsn, op):
    run(dsn, OPEN)  # The action at (0,1).
    stored = """SELECT c.op, b, a FROM undodb.row_changes c JOIN undodb.layouts l ON l.id = c.layout,
                                       unnest(c.before, c.after) images (b, a)
                WHERE l.table_name = 'public.t' AND c.action = (undodb._latest_action()).id"""
    with psycopg.connect(dsn) as conn:
        for condition, count in COUNTS.items():
            chosen = conn.execute(f"SELECT * FROM source WHERE {condition}").fetchall()
            expected = [
                (op, None if op == "insert" else f"({n},{v})", None if op == "delete" else f"({n + 10},{v})")
                for n, v in chosen
            ]
            assert len(expected) == count
            for way, opening in OPENINGS.items():
                conn.execute(f"{opening}; {WRITES[op].format(condition)}")
                assert sorted(conn.execute(stored)) == expected, (way, condition)
                if way == "watched":
                    [effects] = conn.execute("SELECT (undodb._latest_action()).row_counts").fetchone()
                    assert effects.get("public.t", [0, 0, 0]) == [count * (op == kind) for kind in WRITES]
                conn.rollback()


@each_op
def test_a_paused_role_cannot_start_an_action(dsn, new_role, op):
    role = new_role()
    run(dsn, f"GRANT ALL ON t, source TO {role}; SELECT undodb.pause('another')")
    before = snapshot(dsn)
    with connect(as_role(dsn, role)) as conn:
        conn.execute(WRITES[op].format("id = 1"))
        run(dsn, "SELECT undodb.pause(%s)", [role])
        with pytest.raises(psycopg.DatabaseError, match="is paused"):
            conn.execute(WRITES[op].format("id = 2"))
    undo(dsn, value(dsn, "SELECT handle FROM undodb.history WHERE db_user = %s", [role]))
    assert snapshot(dsn) == before


@each_op
def test_a_serializable_write_takes_no_predicate_lock_on_the_history(dsn, op):
    run(dsn, "VACUUM ANALYZE undodb.actions")  # An empty table tempts the planner to scan.
    locked = """SELECT DISTINCT relation::regclass::text FROM pg_locks
                WHERE mode = 'SIReadLock' AND pid = pg_backend_pid()"""
    with connect(dsn) as conn:
        conn.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
        for condition in ("id = 1", "id = 2", "id IN (3, 4)"):
            conn.execute(WRITES[op].format(condition))
        names = [name for (name,) in conn.execute(locked)]
    assert {"t", "source"} & set(names)
    assert not [name for name in names if name.startswith(("undodb.actions", "undodb.changes"))]


def test_quoting_does_not_change_the_image_of_a_name(dsn):
    with connect(dsn) as conn:
        conn.execute("CREATE OPERATOR ### (FUNCTION = int4pl, LEFTARG = int, RIGHTARG = int)")
        for kind, name in NAMES.items():
            conn.execute(f"ALTER TABLE named DROP id, ADD id {kind}")
            conn.execute(f"BEGIN; SET LOCAL quote_all_identifiers = on; INSERT INTO named VALUES ('{name}')")
            [[image]] = conn.execute("SELECT after FROM undodb.changes ORDER BY id DESC LIMIT 1").fetchone()
            assert image == (f'("{name}")' if "(" in name else f"({name})"), kind
            conn.execute("ROLLBACK")


def test_quoting_changes_no_layout_and_no_count(dsn):
    run(dsn, "CREATE TABLE parent (id int PRIMARY KEY)")
    run(
        dsn, "CREATE TABLE child (id int REFERENCES parent ON DELETE CASCADE); SELECT undodb.untrack('child')"
    )
    script = f"SELECT undodb.begin_action(); {OPEN}; INSERT INTO parent SELECT count(*) FROM parent"
    run(dsn, script)
    with connect(dsn, options="-c quote_all_identifiers=on") as conn:
        conn.execute(script)
        assert rows(dsn, "SELECT count(DISTINCT layout), count(*) FROM undodb.changes WHERE rows > 0") == [
            (2, 4)
        ]
    assert rows(dsn, "SELECT DISTINCT row_counts FROM undodb.actions WHERE counts_rows") == [
        ({"public.opening": [1, 0, 0], "public.parent": [1, 0, 0]},)
    ]
