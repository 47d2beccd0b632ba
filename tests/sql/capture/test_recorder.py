"""What plain clients write is recorded as one action per transaction, and their writes work as before."""

import psycopg
import pytest

from tests.support.harness import act, as_role, connect, rows, run, snapshot, undo, value

SETUP = """
    CREATE TABLE t (id int PRIMARY KEY, v text);
    INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c');
    CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE);
    INSERT INTO child VALUES (3), (3);
    CREATE VIEW shown AS SELECT * FROM t;
    CREATE TABLE parted (id int) PARTITION BY LIST (id);
    CREATE TABLE part_1 PARTITION OF parted FOR VALUES IN (1);
    CREATE TABLE part_2 PARTITION OF parted FOR VALUES IN (2);
    INSERT INTO parted VALUES (1);
    CREATE TABLE elder (id int);
    CREATE TABLE heir (extra text) INHERITS (elder);
    INSERT INTO heir VALUES (1, 'x');
    CREATE TABLE numbered (id serial);
"""

WRITES = {
    "INSERT INTO t VALUES (4, 'd')": 1,
    "INSERT INTO t SELECT n FROM generate_series(4, 6) n": 3,
    "UPDATE t SET v = 'z' WHERE id = 1": 1,
    "UPDATE t SET v = 'z'": 3,
    "DELETE FROM t WHERE id = 1": 1,
    "DELETE FROM t": 5,
    "TRUNCATE t CASCADE": 5,
    "INSERT INTO t VALUES (1, 'z'), (4, 'z') ON CONFLICT (id) DO UPDATE SET v = EXCLUDED.v": 2,
    "WITH gone AS (DELETE FROM t WHERE id = 1 RETURNING id) INSERT INTO t SELECT id + 10 FROM gone": 2,
    "UPDATE shown SET v = 'z' WHERE id = 2": 1,
    "DO $$ BEGIN UPDATE t SET v = 'y' WHERE id = 1; UPDATE t SET v = 'z' WHERE id = 2; END $$": 2,
    "UPDATE parted SET id = 2": 1,
    "INSERT INTO part_2 VALUES (2)": 1,
    "UPDATE elder SET id = 2": 1,
    "SET LOCAL session_replication_role = replica; UPDATE t SET v = 'z' WHERE id = 1": 1,
}


@pytest.fixture
def dsn(installed_in_place):
    return installed_in_place(SETUP)


def history(dsn, columns="handle, rows"):
    return rows(dsn, f"SELECT {columns} FROM undodb.history ORDER BY created_at")


def current_handle(conn):
    return conn.execute("SELECT undodb.current_handle()").fetchone()[0]


def assert_undoes_everything(dsn, handle, before):
    assert snapshot(dsn) != before
    assert undo(dsn, handle)["status"] == "undone"
    assert snapshot(dsn) == before


def test_each_kind_of_write_is_one_action(dsn):
    before = snapshot(dsn)
    writes = dict(WRITES)
    if int(value(dsn, "SHOW server_version_num")) >= 150000:
        writes[
            """MERGE INTO t USING (VALUES (1), (2), (9)) s (id) ON s.id = t.id
                  WHEN MATCHED AND t.id = 1 THEN DELETE WHEN MATCHED THEN UPDATE SET v = 'z'
                  WHEN NOT MATCHED THEN INSERT VALUES (s.id)"""
        ] = 3
    for write, count in writes.items():
        known = len(history(dsn))
        handle = act(dsn, write)
        assert history(dsn)[known:] == [(handle, count)], write
        assert_undoes_everything(dsn, handle, before)


def test_copy_by_a_role_with_no_rights_on_undodb(dsn, new_role):
    role = new_role()
    run(dsn, f"GRANT INSERT ON t TO {role}")
    granted = history(dsn, "actor, db_user, rows")
    with connect(as_role(dsn, role)) as conn, conn.cursor().copy("COPY t FROM STDIN") as copy:
        copy.write("4\td\n5\te\n")
    assert history(dsn, "actor, db_user, rows") == [*granted, (role, role, 2)]


def test_transactions_on_one_connection_are_separate_actions(dsn):
    with connect(dsn) as conn:
        conn.execute("UPDATE t SET v = 'x' WHERE id = 1")
        with conn.transaction():
            conn.execute("UPDATE t SET v = 'y' WHERE id = 1")
            conn.execute("DELETE FROM child")
        conn.execute(
            "DO $$ BEGIN INSERT INTO t VALUES (4); COMMIT; INSERT INTO t VALUES (5), (6); END $$",
        )
    assert history(dsn, "rows") == [(1,), (3,), (1,), (2,)]


def test_a_write_that_changes_nothing_has_no_handle(dsn):
    script = "UPDATE t SET v = 'z' WHERE false; DELETE FROM t WHERE false; INSERT INTO t SELECT 1 WHERE false"
    assert act(dsn, script) is None


def test_begin_action_divides_a_transaction(dsn):
    before = snapshot(dsn)
    with psycopg.connect(dsn) as conn:
        assert current_handle(conn) is None
        conn.execute("UPDATE t SET v = 'x' WHERE id = 1")
        first = current_handle(conn)
        [second] = conn.execute("SELECT undodb.begin_action('bot')").fetchone()
        conn.execute("DELETE FROM t WHERE id = 3")
        assert current_handle(conn) == second
        conn.commit()
        assert current_handle(conn) is None
    assert history(dsn, "handle, actor, statement, rows") == [
        (first, "postgres", "UPDATE t SET v = ? WHERE id = ?", 1),
        (second, "bot", "DELETE FROM t WHERE id = ?", 3),
    ]
    assert_undoes_everything(dsn, value(dsn, "SELECT DISTINCT transaction FROM undodb.history"), before)


def test_rollbacks_take_their_history_with_them(dsn):
    before = snapshot(dsn)
    run(dsn, "BEGIN; DELETE FROM t; ROLLBACK")
    handle = act(
        dsn,
        """SAVEPOINT s; DELETE FROM t; ROLLBACK TO s;
           UPDATE t SET v = 'x' WHERE id = 1;
           SAVEPOINT s; SELECT undodb.begin_action('bot'); DELETE FROM t; ROLLBACK TO s;
           SAVEPOINT s; UPDATE t SET v = 'y' WHERE id = 2; RELEASE s""",
    )
    assert history(dsn) == [(handle, 2)]
    assert_undoes_everything(dsn, handle, before)


@pytest.mark.parametrize("opening", ["", "UPDATE t SET v = 'x' WHERE id = 1;"], ids=["first", "midway"])
def test_a_spoiled_setting_loses_nothing(dsn, opening):
    committed = act(dsn, "INSERT INTO t VALUES (4)")
    before = snapshot(dsn)
    address = value(dsn, "SELECT ctid::text FROM undodb.actions")
    forgeries = [address, "", "junk", "(0,0)", "(4294967295,1)", "(99999999999,1)", "(0,70000)", "(-1,-1)"]
    writes = ["UPDATE t SET v = 'y' WHERE id = 2", "DELETE FROM child", "UPDATE elder SET id = 2"]
    for spoil in ["RESET ALL", *(f"SET undodb.action = '{forged}'" for forged in forgeries)]:
        handle = act(dsn, opening + "".join(f"{spoil}; {write};" for write in writes) + spoil)
        assert dict(history(dsn))[handle] == 4 + bool(opening), spoil
        assert_undoes_everything(dsn, handle, before)
    assert dict(history(dsn))[committed] == 1


def test_the_address_of_an_action_that_was_rolled_back_loses_nothing(dsn):
    with psycopg.connect(dsn) as conn:
        conn.execute("SAVEPOINT s; INSERT INTO t VALUES (4); SELECT undodb.current_handle()")
        [address] = conn.execute("SHOW undodb.action").fetchone()
        conn.execute(f"ROLLBACK TO s; SET undodb.action = '{address}'; INSERT INTO t VALUES (5)")
    assert history(dsn, "rows") == [(1,)]


def test_a_prepared_transaction_is_recorded_when_it_commits(dsn):
    before = snapshot(dsn)
    with connect(dsn) as conn:
        conn.execute("BEGIN; DELETE FROM t WHERE id = 1; TRUNCATE child; PREPARE TRANSACTION 'kept'")
        conn.execute("BEGIN; DELETE FROM parted; PREPARE TRANSACTION 'dropped'")
        assert history(dsn) == []
        conn.execute("COMMIT PREPARED 'kept'")
        conn.execute("ROLLBACK PREPARED 'dropped'")
    [(handle, count)] = history(dsn)
    assert count == 3
    assert_undoes_everything(dsn, handle, before)


@pytest.mark.parametrize("actor", [None, "bot"])
def test_serializable_writers_do_not_fail_each_other(dsn, actor):
    run(dsn, "VACUUM ANALYZE")  # Empty tables tempt the planner to scan, which would lock them whole.
    writers = [connect(dsn) for _ in range(3)]
    steps = [
        "BEGIN ISOLATION LEVEL SERIALIZABLE",
        *(["SELECT undodb.begin_action('bot')"] if actor else []),
        "INSERT INTO numbered DEFAULT VALUES",
        "INSERT INTO numbered SELECT generate_series(1, 2)",
        "INSERT INTO heir VALUES (1)",
        "SELECT undodb.current_handle()",
        "COMMIT",
    ]
    for step in steps:
        for conn in writers:
            conn.execute(step)
    for conn in writers:
        conn.close()
    assert history(dsn, "tier, rows") == [("reversible", 4)] * 3


def test_lastval_is_still_the_applications(dsn):
    with connect(dsn) as conn:
        conn.execute("ALTER TABLE numbered ADD later int")
        conn.execute("INSERT INTO numbered DEFAULT VALUES; SELECT undodb.begin_action(); DELETE FROM t")
        assert conn.execute("SELECT lastval()").fetchone() == (1,)


def test_many_writes_use_no_subtransaction_ids(dsn):
    # Past 64 of them in one transaction, every other session's snapshots get slower.
    act(dsn, "INSERT INTO numbered DEFAULT VALUES; INSERT INTO numbered VALUES (1), (2);" * 40)
    assert value(dsn, "SELECT count(DISTINCT xmin::text) FROM undodb.changes") == 1


def test_actions_get_different_ids(dsn):
    with connect(dsn) as conn:
        for _ in range(20):
            conn.execute("SELECT undodb.begin_action(); INSERT INTO numbered DEFAULT VALUES;" * 5)
    assert history(dsn, "rows") == [(1,)] * 100


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_session_follows_the_policy_and_its_roles_kind_as_they_change(dsn, new_role, isolation):
    role = new_role()
    run(dsn, f"GRANT INSERT ON child TO {role}")
    with connect(as_role(dsn, role)) as conn:

        def write():
            conn.execute(f"BEGIN ISOLATION LEVEL {isolation}; INSERT INTO child VALUES (1); COMMIT")
            return rows(
                dsn,
                """SELECT round(extract(epoch FROM undo_until - created_at) / 3600), is_agent_role
                   FROM undodb.actions ORDER BY created_at DESC LIMIT 1""",
            )[0]

        assert [write() for _ in range(7)] == [(24, False)] * 7
        run(dsn, "SELECT undodb.set_policy('undo_window', '2 hours')")
        assert write() == (2, False)
        run(dsn, "SELECT undodb.add_agent(%s)", [role])
        assert write() == (2, True)

        # A plan made under an old snapshot must not keep what that snapshot shows.
        conn.execute(f"BEGIN ISOLATION LEVEL {isolation}; SELECT 1")
        run(dsn, "SELECT undodb.remove_agent(%s), undodb.set_policy('undo_window', '3 hours')", [role])
        conn.execute("INSERT INTO child VALUES (1); COMMIT")
        assert write() == (3, False)


def test_a_policy_that_was_rolled_back_is_forgotten(dsn):
    with connect(dsn) as conn:
        conn.execute("BEGIN; SELECT undodb.set_policy('undo_window', '0'); DELETE FROM child; ROLLBACK")
        conn.execute("DELETE FROM child")
    assert history(dsn, "undo_until > now() + '23 hours'") == [(True,)]
