"""Conflicts, limits and rights of schema changes, through the wrapper and from other clients."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

import undodb
from tests.support.clients import dump, psql
from tests.support.harness import act, as_role, connect, prepare, rows, run, undo, value
from tests.support.schemas import loose_dump
from tests.support.wrapper import held

SETUP = """
    CREATE TABLE t (id int PRIMARY KEY, n int CHECK (n > 0), note text, price numeric(6,2), code varchar(3));
    INSERT INTO t VALUES (1, 1, 'one', 1.25, 'a'), (2, 2, 'two', 7.75, 'b');
    CREATE TABLE child (t_id int REFERENCES t, kind varchar(9) CHECK (kind IN ('a', 'b')));
    INSERT INTO child VALUES (1, 'a');
    CREATE TABLE loose (id int); INSERT INTO loose VALUES (1);
    CREATE TYPE colour AS ENUM ('red');
"""
STALE_VIEW = "CREATE MATERIALIZED VIEW m AS TABLE t; UPDATE t SET n = 9"
LATEST = "SELECT handle FROM undodb.history ORDER BY created_at DESC LIMIT 1"


@pytest.fixture
def dsn(installed):
    return installed(SETUP, exclude=("loose",))


@pytest.mark.parametrize(
    ("change", "later", "message"),
    [
        ("DROP TABLE child", "CREATE TABLE child ()", "has been taken"),
        ("DROP TABLE child", "CREATE VIEW child AS SELECT", "already exists"),
        ("DROP TABLE child", "DELETE FROM t", "foreign key"),
        ("ALTER TABLE t DROP note", "ALTER TABLE t ADD note int", "has been taken"),
        ("ALTER TABLE child DROP kind", "UPDATE child SET t_id = 2", "no key"),
        ("ALTER TABLE t DROP note", "UPDATE t SET id = 9 WHERE id = 2", "keys of"),
        ("ALTER TABLE t DROP note", "DROP TABLE child; ALTER TABLE t ALTER id TYPE char(4)", "keys of"),
        ("ALTER TABLE t DROP note", "ALTER TABLE t ALTER id TYPE int USING 3 - id", "keys of"),
        ("ALTER TABLE t ALTER price TYPE int", "ALTER TABLE t RENAME id TO key", "renamed"),
        ("ALTER TABLE t RENAME TO u", "CREATE TABLE t ()", "has been taken"),
        ("ALTER TABLE child RENAME TO u", "DROP TABLE u; CREATE TABLE u ()", "another table"),
        (
            "CREATE VIEW v AS SELECT (1 + 2) * 3 AS n",
            "CREATE OR REPLACE VIEW v AS SELECT 1 + 2 * 3 AS n",
            "changed since",
        ),
        ("CREATE TABLE u (id int)", "INSERT INTO u VALUES (1)", "rows have changed"),
        ("CREATE TABLE u AS TABLE t", "UPDATE u SET n = 9", "rows have changed"),
        ("CREATE TABLE u (id int)", "CREATE INDEX ON u (id)", "added later"),
        ("CREATE TABLE u (id int)", "CREATE VIEW v AS TABLE u", "depend on it"),
        (
            "CREATE TABLE u (id int) PARTITION BY LIST (id)",
            "CREATE TABLE u1 PARTITION OF u DEFAULT",
            "added later",
        ),
        ("CREATE SCHEMA s", "CREATE TABLE s.t ()", "depend on it"),
        ("ALTER TABLE t ADD x int", "UPDATE t SET x = 1 WHERE id = 1", "new column"),
        ("ALTER TABLE t ADD x int DEFAULT 1", "UPDATE t SET x = NULL WHERE id = 1", "new column"),
        ("ALTER TABLE t ADD x float8 DEFAULT random()", "UPDATE t SET x = 1 WHERE id = 1", "have changed"),
        ("ALTER TABLE t ALTER price TYPE int", "UPDATE t SET price = 5 WHERE id = 1", "have changed"),
        ("ALTER TABLE t ALTER code TYPE text", "UPDATE t SET code = 'longer'", "exactly"),
        ("ALTER TABLE t DROP CONSTRAINT t_n_check", "UPDATE t SET n = 0", "violated"),
        ("ALTER TABLE t ALTER n SET DEFAULT 1", "ALTER TABLE t ALTER n SET DEFAULT 2", "changed since"),
    ],
)
def test_later_work_is_a_conflict(server, agent, dsn, change, later, message):
    handle = agent(dsn).execute(change).action.handle
    run(dsn, later)
    before = loose_dump(server, dsn)
    with pytest.raises(undodb.Conflict, match=message):
        undo(dsn, handle)
    assert value(dsn, "SELECT count(*) FROM undodb.conflicts(%s)", [handle]) == 1
    assert loose_dump(server, dsn) == before


def test_later_work_beside_a_column_is_kept(agent, dsn):
    conn = agent(dsn)
    handle = conn.execute("ALTER TABLE t DROP note, ALTER code TYPE text, ADD x int DEFAULT 1").action.handle
    run(
        dsn,
        "UPDATE t SET n = 9, code = 'new' WHERE id = 1;"
        "DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (2, 3)",
    )
    conn.undo(handle)
    assert rows(dsn, "SELECT id, n, note, code FROM t ORDER BY id") == [
        (1, 9, "one", "new"),
        (2, 3, None, None),
    ]


def test_earlier_handles_work_after_a_restore(server, agent, dsn):
    conn = agent(dsn, autocommit=False)
    before = loose_dump(server, dsn)
    steps = [
        "UPDATE t SET note = 'x'",
        "ALTER TABLE t DROP note",
        "DELETE FROM t WHERE id = 2",
        "DROP TABLE t CASCADE",
    ]
    actions = [conn.execute(step).action for step in steps]
    conn.commit()
    for action in reversed(actions):
        conn.undo(action.handle)
    conn.commit()
    assert loose_dump(server, dsn) == before
    assert "public.t" in value(dsn, "SELECT undodb.status()")["tracked"]

    [transaction] = {conn.execute(step).action.transaction for step in steps}
    conn.commit()
    undo(dsn, transaction)
    assert loose_dump(server, dsn) == before


def test_a_check_that_postgres_prints_anew_is_no_obstacle(agent, dsn):
    run(dsn, "ALTER TABLE child ADD CONSTRAINT nested CHECK (t_id BETWEEN 0 AND 9 AND kind <> '')")
    conn = agent(dsn)
    conn.undo(conn.execute("DROP TABLE child").action.handle)
    assert "kind" in value(
        dsn, "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conname = 'nested'"
    )


def test_previews_and_history_say_what_goes(agent, dsn):
    run(dsn, "SELECT undodb.mask('t', 'note')")
    conn = agent(dsn)
    preview = conn.preview("DROP TABLE t CASCADE")
    assert (preview.tier, preview.rows, preview.tables[0].deleted) == ("reversible", 2, 2)
    assert preview.schema_changes == [
        "drops table public.t",
        "drops constraint child_t_id_fkey ON public.child",
    ]
    handle = conn.execute("DROP TABLE t CASCADE").action.handle
    assert rows(dsn, "SELECT op, before ->> 'note' FROM undodb.diff(%s)", [handle]) == [("delete", "***")] * 2
    assert rows(dsn, "SELECT undodb.inverse(%s)", [handle])[0][0].startswith(
        "CREATE TABLE public.t (id integer"
    )
    assert conn.undo(handle).rows == 2
    assert (
        rows(dsn, "SELECT before ->> 'note' FROM undodb.diff(%s)", [act(dsn, "UPDATE t SET n = 5")])
        == [("***",)] * 2
    )


@pytest.mark.parametrize(
    ("setup", "change", "reason"),
    [
        ("", "DROP TABLE loose", "not recorded"),
        ("", "ALTER TABLE loose ALTER id TYPE bool USING id > 0", "not recorded"),
        ("SELECT undodb.set_policy('max_saved_size', '1 kB')", "DROP TABLE child", "max_saved_size"),
        (STALE_VIEW, "DROP TABLE t CASCADE", "filled anew"),
        ("CREATE TYPE span AS RANGE (SUBTYPE = int)", "DROP TYPE span", "cannot bring back"),
        (
            "CREATE TYPE pair AS (a int); CREATE TABLE pairs OF pair",
            "ALTER TYPE pair RENAME ATTRIBUTE a TO b CASCADE",
            "typed one",
        ),
        ("CREATE DOMAIN tint AS colour", "ALTER TYPE colour ADD VALUE 'blue'", "depends on it"),
        ("", "CREATE TABLE information_schema.u ()", "cannot take back"),
        ("", "DROP TABLE child, information_schema.sql_parts", "not saved"),
        ("", "COMMENT ON TYPE t IS 'its row type'", "cannot take back"),
        ("", 'CREATE COLLATION plain FROM "C"', "cannot take back"),
        ("", "CREATE TABLE u AS SELECT pg_stat_reset()::text", "statistics"),
    ],
)
def test_what_cannot_be_taken_back_is_held_with_its_reason(server, agent, dsn, setup, change, reason):
    run(dsn, setup)
    before = loose_dump(server, dsn)
    conn = agent(dsn)
    request = held(conn.execute, change)
    assert request.preview.tier == "irreversible"
    assert reason in " ".join(request.reasons)
    assert loose_dump(server, dsn) == before
    run(dsn, "SELECT undodb.approve(%s)", [request.id])
    with pytest.raises(undodb.NotUndoable):
        conn.undo(conn.run_approved(request.id).action.handle)


def test_max_rows_counts_dropped_rows(either, dsn):
    run(dsn, "SELECT undodb.set_policy('max_rows', '1')")
    conn = either(dsn)
    conn.execute("ALTER TABLE t ALTER code TYPE varchar(20)")  # which touches no row
    request = held(conn.execute, "ALTER TABLE t DROP note")
    assert (request.preview.tier, request.preview.rows) == ("reversible", 2)
    run(dsn, "SELECT undodb.approve(%s)", [request.id])
    conn.undo(conn.run_approved(request.id).action.handle)
    assert value(dsn, "SELECT min(note) FROM t") == "one"


def test_a_change_that_changes_nothing_has_no_action(agent, dsn):
    conn = agent(dsn)
    for statement in (
        "DROP TABLE IF EXISTS nothing",
        "CREATE TABLE IF NOT EXISTS t ()",
        "DROP INDEX CONCURRENTLY IF EXISTS i",
    ):
        assert conn.execute(statement).action is None
    with pytest.raises(psycopg.errors.DependentObjectsStillExist):
        conn.execute("DROP TABLE t")
    assert value(dsn, "SELECT count(*) FROM undodb.history") == 0
    for statement in (
        "COMMENT ON TABLE t IS 'x'",
        "ALTER TABLE t ALTER n SET DEFAULT 1",
        "CREATE OR REPLACE VIEW v AS TABLE t",
    ):
        assert [conn.execute(statement).action is None for _ in range(2)] == [False, True]


def test_concurrently(server, either, dsn):
    conn = either(dsn)
    dumps, handles = [], []
    for statement in ("CREATE INDEX CONCURRENTLY i ON t (lower(note))", "DROP INDEX CONCURRENTLY i"):
        dumps.append(loose_dump(server, dsn))
        handles.append(conn.execute(statement).action.handle)
    with pytest.raises(psycopg.errors.UniqueViolation):
        conn.execute("CREATE UNIQUE INDEX CONCURRENTLY broken ON t ((1))")
    conn.undo(value(dsn, LATEST))
    assert value(dsn, "SELECT to_regclass('broken')") is None
    with pytest.raises(psycopg.errors.UniqueViolation):
        run(dsn, "CREATE UNIQUE INDEX CONCURRENTLY broken ON t ((1))")
    assert conn.execute("DROP INDEX CONCURRENTLY broken").action.tier == "irreversible"
    while handles:
        conn.undo(handles.pop())
        assert loose_dump(server, dsn) == dumps.pop()
    run(dsn, "CREATE INDEX CONCURRENTLY j ON t (n)")
    run(dsn, "DROP INDEX CONCURRENTLY j")


def test_a_migration_that_loses_no_values_reads_no_rows(server, dsn):
    before = loose_dump(server, dsn)
    with psycopg.connect(dsn) as conn:
        conn.execute(
            "ALTER TABLE t ADD x int, ALTER n TYPE bigint, ALTER code TYPE varchar(9), ALTER n DROP NOT NULL;"
            "CREATE INDEX ON t (x); DROP TYPE colour"
        )
        saved = conn.execute("SELECT pg_stat_get_xact_tuples_inserted('undodb.saved_rows'::regclass)")
        assert saved.fetchone() == (0,)
    undo(dsn, value(dsn, LATEST))
    assert loose_dump(server, dsn) == before


@pytest.mark.parametrize(
    "drop",
    [
        "DROP TABLE child, loose",
        "BEGIN ISOLATION LEVEL REPEATABLE READ; DROP TABLE child; COMMIT",
        """DROP TABLE U&"!0063hild" UESCAPE '!'""",
        'ALTER TABLE t DROP note, ALTER price TYPE int; CREATE COLLATION plain FROM "C"',
    ],
)
def test_an_unsaved_drop_is_irreversible_or_refused(server, dsn, drop):
    before = loose_dump(server, dsn)
    run(dsn, "SELECT undodb.set_policy('guard_drops', 'on')")
    with pytest.raises(undodb.Refused, match="guard_drops"):
        run(dsn, drop)
    assert loose_dump(server, dsn) == before
    undo(dsn, act(dsn, "DROP TABLE t CASCADE"))

    run(dsn, "SELECT undodb.set_policy('guard_drops', 'off')")
    run(dsn, drop)
    with pytest.raises(undodb.NotUndoable):
        undo(dsn, value(dsn, LATEST))


def test_status_says_when_other_clients_drops_are_not_saved(dsn, new_database, new_role):
    owner = new_role()
    plain = prepare(as_role(new_database(owner), owner), "")
    assert ["drops is not saved" in str(value(each, "SELECT undodb.status()")) for each in (dsn, plain)] == [
        False,
        True,
    ]


def test_a_dropped_table_comes_back_in_a_restored_database(server, dsn, new_database):
    before = rows(dsn, "TABLE t")
    earlier, handle = act(dsn, "UPDATE t SET n = 7"), act(dsn, "DROP TABLE t CASCADE")
    psql(server, restored := new_database(), dump(server, dsn), "--set=ON_ERROR_STOP=1")
    undo(restored, handle)
    undo(restored, earlier)
    assert rows(restored, "SELECT * FROM t ORDER BY id") == before


def test_a_restore_runs_the_owners_code_as_the_owner(server, dsn, new_role):
    owner = new_role()
    run(dsn, f"CREATE SCHEMA theirs AUTHORIZATION {owner}")
    run(
        as_role(dsn, owner),
        f"""CREATE FUNCTION theirs.ok(int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$
              BEGIN ASSERT current_user = '{owner}'; RETURN $1; END $$;
            CREATE DOMAIN theirs.d AS int CHECK (theirs.ok(VALUE) > 0);
            CREATE TABLE theirs.t (a theirs.d, b int CHECK (theirs.ok(b) > 0),
                                   c int GENERATED ALWAYS AS (theirs.ok(b)) STORED);
            CREATE INDEX ON theirs.t (theirs.ok(b)); INSERT INTO theirs.t VALUES (1, 2)""",
    )
    before = loose_dump(server, dsn)
    for drop in ("ALTER TABLE theirs.t DROP a", "DROP SCHEMA theirs CASCADE"):
        undo(dsn, act(as_role(dsn, owner), drop))
        assert loose_dump(server, dsn) == before


def test_an_owner_who_may_not_create_gets_its_table_back(server, dsn, new_role):
    run(dsn, f"REVOKE CREATE ON SCHEMA public FROM PUBLIC; ALTER TABLE t OWNER TO {new_role()}")
    before = loose_dump(server, dsn)
    undo(dsn, act(dsn, "DROP TABLE t CASCADE"))
    assert loose_dump(server, dsn) == before


def test_nobody_has_a_table_copied_that_they_could_not_drop(dsn, new_role):
    with psycopg.connect(as_role(dsn, new_role())) as conn, connect(dsn) as admin:
        conn.execute(
            "SELECT undodb._begin_write(NULL, '', NULL), "
            "undodb._open_schema_change('{drop table t}', '{public}')"
        )
        assert admin.execute("SELECT count(*) FROM pg_locks WHERE relation = 't'::regclass").fetchone() == (
            0,
        )
        conn.rollback()


def test_a_restored_table_keeps_its_search_path(server, dsn):
    before = loose_dump(server, dsn)
    handle = act(dsn, "DROP TABLE child")
    with connect(dsn, options="-c search_path=elsewhere") as conn:
        conn.execute("SELECT undodb.undo(%s)", [handle])
    assert loose_dump(server, dsn) == before


def test_ddl_works_where_a_restore_left_out_the_privileges(dsn, new_role):
    role = new_role()
    run(dsn, f"REVOKE ALL ON SCHEMA undodb FROM PUBLIC; CREATE SCHEMA s AUTHORIZATION {role}")
    run(as_role(dsn, role), "CREATE TABLE s.t (id int); DROP TABLE s.t")
    assert value(dsn, f"SELECT tier FROM undodb.history WHERE handle = ({LATEST})") == "irreversible"


def test_a_migration_may_widen_before_its_drop_and_retype_after(server, dsn):
    before = loose_dump(server, dsn)
    with psycopg.connect(dsn) as conn:
        for change in ("ALTER id TYPE bigint", "DROP note", "ALTER price TYPE int"):
            conn.execute(f"ALTER TABLE t {change}")
    undo(dsn, value(dsn, LATEST))
    assert loose_dump(server, dsn) == before


def test_an_operator_rescues_what_was_saved(dsn):
    before = rows(dsn, "TABLE child")
    handle = act(dsn, 'CREATE COLLATION plain FROM "C"; DROP TABLE child, loose')
    with pytest.raises(undodb.NotUndoable, match="skip"):
        undo(dsn, handle)
    result = undo(dsn, handle, "skip")
    assert (result["status"], result["rows"], len(result["skipped"])) == ("partial", 1, 2)
    assert (rows(dsn, "TABLE child"), rows(dsn, "TABLE loose")) == (before, [])


def test_a_restarted_sequence_is_moved_forward_again(dsn):
    run(dsn, "CREATE SEQUENCE s; SELECT setval('s', 7)")
    undo(
        dsn,
        act(dsn, "ALTER SEQUENCE s RESTART; SAVEPOINT a; DROP TABLE loose; ROLLBACK TO a; DROP TABLE child"),
    )
    assert value(dsn, "SELECT nextval('s')") == 8


def test_only_the_table_that_goes_is_locked_and_copied(dsn):
    run(
        dsn,
        "CREATE SCHEMA child; CREATE TABLE child.t (id int); CREATE RULE r AS ON DELETE TO loose DO NOTHING",
    )
    with psycopg.connect(dsn) as reader, psycopg.connect(dsn, options="-c lock_timeout=5s") as conn:
        reader.execute("SELECT FROM t, child")
        conn.execute("DROP TABLE child.t; CREATE TEMP TABLE t (); DROP TABLE t")
        reader.rollback()
        inserted = "SELECT pg_stat_get_xact_tuples_inserted('undodb.saved_rows'::regclass)"
        for statement in (
            "ALTER TABLE t DROP IF EXISTS x, ALTER id DROP IDENTITY IF EXISTS",
            "DROP RULE IF EXISTS r ON t",
        ):
            [(earlier,)] = conn.execute(inserted)
            conn.execute(statement)
            assert conn.execute(inserted).fetchone() == (earlier,)


def test_a_dump_that_cleans_up_first_has_its_drop_saved(server, dsn):
    stale = dump(server, dsn, "--table=child", "--clean", "--if-exists")
    run(dsn, "UPDATE child SET kind = 'b'")
    psql(server, dsn, stale)
    saved = "SELECT before ->> 'kind' FROM undodb.history, undodb.diff(handle) WHERE op = 'delete'"
    assert rows(dsn, saved) == [("b",)]


@pytest.mark.parametrize(
    "drop",
    [
        "DROP FUNCTION undodb.purge",
        "ALTER TABLE undodb.changes DROP before CASCADE",
        "DROP INDEX undodb.actions_created_at",
    ],
)
def test_undodbs_own_objects_stay(dsn, drop):
    with pytest.raises(undodb.Refused, match="uninstall"):
        run(dsn, drop)


def test_a_row_newer_than_a_dropped_serial_column_gets_the_next_value(agent, dsn):
    run(dsn, "ALTER TABLE t ADD ticket serial UNIQUE")
    handle = agent(dsn).execute("ALTER TABLE t DROP ticket").action.handle
    run(dsn, "INSERT INTO t VALUES (3)")
    undo(dsn, handle)
    assert rows(dsn, "SELECT ticket FROM t ORDER BY id") == [(1,), (2,), (3,)]


def test_a_row_of_a_dropped_table_can_be_forgotten(server, dsn):
    handle = act(dsn, "DROP TABLE t CASCADE")
    assert value(dsn, "SELECT undodb.forget(undodb.dropped_table('t'), %s)", ['{"id": 2}']) == 1
    assert [row in dump(server, dsn) for row in ("1,1,one", "2,2,two")] == [True, False]
    with pytest.raises(undodb.NotUndoable):
        undo(dsn, handle)


def test_a_dropped_column_is_matched_by_the_key_that_its_table_had_then(dsn):
    run(dsn, "CREATE TABLE u AS SELECT id, n, note FROM t; ALTER TABLE u ADD PRIMARY KEY (id)")
    handle = act(dsn, "ALTER TABLE u DROP note")
    run(dsn, "UPDATE u SET n = 9")
    undo(dsn, handle)
    assert rows(dsn, "TABLE u ORDER BY id") == [(1, 9, "one"), (2, 9, "two")]

    run(dsn, "ALTER TABLE u DROP CONSTRAINT u_pkey; UPDATE u SET id = 1, n = id")
    handle = act(dsn, "ALTER TABLE u DROP note")
    run(dsn, "UPDATE u SET n = 1 WHERE n = 1")  # now last in the table
    undo(dsn, handle)
    assert rows(dsn, "TABLE u ORDER BY n") == [(1, 1, "one"), (1, 2, "two")]


def test_an_older_handle_works_again_once_a_recomputing_is_undone(agent, dsn):
    conn = agent(dsn)
    older = conn.execute("DELETE FROM t WHERE id = 2").action.handle
    scaled = conn.execute("ALTER TABLE t ALTER n TYPE bigint USING n * 100").action.handle
    with pytest.raises(undodb.Conflict, match="recomputed"):
        conn.undo(older)
    conn.undo(scaled)
    conn.undo(older)
    assert rows(dsn, "SELECT n FROM t ORDER BY id") == [(1,), (2,)]


def test_a_dropped_column_of_object_names_comes_back(dsn):
    run(dsn, "CREATE TABLE u AS SELECT 1 AS id, 't'::regclass AS source")
    undo(dsn, act(dsn, "ALTER TABLE u DROP source"))
    assert value(dsn, "SELECT source = 't'::regclass FROM u")


def test_a_columns_own_options_come_back(server, agent, dsn):
    run(dsn, "ALTER TABLE t ALTER note SET (n_distinct = 5)")
    before = loose_dump(server, dsn)
    conn = agent(dsn)
    conn.undo(conn.execute("ALTER TABLE t DROP note").action.handle)
    assert "n_distinct=5" in before
    assert loose_dump(server, dsn) == before


@pytest.mark.parametrize(
    "script",
    [
        "/* a /* b */ c */ DROP TABLE child",
        "/* /* */ it's; */ SELECT '/*'; DROP /**/ /*/* /*/ **/ */*/ TABLE child /* ' */",
        "/* " * 8 + "*/ " * 8 + "DROP TABLE child",
    ],
)
def test_nested_comments_do_not_hide_a_drop(server, dsn, script):
    before = loose_dump(server, dsn)
    undo(dsn, act(dsn, script))
    assert loose_dump(server, dsn) == before


def test_undoing_an_heir_gives_its_parent_statement_triggers_again(server, agent, dsn):
    before = loose_dump(server, dsn)
    conn = agent(dsn)
    handle = conn.execute("CREATE TABLE heir () INHERITS (t); UPDATE t SET n = 5").action.handle
    after = loose_dump(server, dsn)
    assert "undodb_row" in after
    undone = conn.undo(handle).handle
    assert loose_dump(server, dsn) == before
    redone = conn.undo(undone).handle
    assert loose_dump(server, dsn) == after
    conn.undo(redone)
    assert loose_dump(server, dsn) == before


def test_a_parent_gets_statement_triggers_again_whichever_heir_is_undone_last(server, agent, dsn):
    before = loose_dump(server, dsn)
    conn = agent(dsn)
    for handle in [conn.execute(f"CREATE TABLE {name} () INHERITS (t)").action.handle for name in "ab"]:
        conn.undo(handle)
    assert loose_dump(server, dsn) == before


def test_clustering_on_an_index_has_a_handle(server, agent, dsn):
    run(dsn, "CREATE INDEX by_note ON t (note)")
    conn = agent(dsn)
    dumps, handles = [], []
    for statement in ("CLUSTER t USING t_pkey", "CLUSTER by_note ON t"):
        dumps.append(loose_dump(server, dsn))
        handles.append(conn.execute(statement).action.handle)
    assert [conn.execute(again).action for again in ("CLUSTER t USING by_note", "CLUSTER t")] == [None] * 2
    while handles:
        conn.undo(handles.pop())
        assert loose_dump(server, dsn) == dumps.pop()


REGRANT = "GRANT SELECT ON t TO {0} WITH GRANT OPTION; SET ROLE {0}; GRANT SELECT {1} ON t TO PUBLIC"


@pytest.mark.parametrize(
    ("setup", "script", "reason"),
    [
        (REGRANT.format("pg_monitor", ""), "DROP TABLE t CASCADE", "another role has granted"),
        (REGRANT.format("pg_monitor", "(note)"), "ALTER TABLE t DROP note", "another role has granted"),
        (
            REGRANT.format("pg_monitor", ""),
            "REVOKE ALL ON t FROM pg_monitor CASCADE; ALTER TABLE t DROP note",
            "another role has granted",
        ),
        ("CREATE UNIQUE INDEX CONCURRENTLY ON t ((1))", "DROP TABLE t CASCADE", "invalid"),
        (STALE_VIEW, "DROP TABLE t CASCADE", "filled anew"),
        (STALE_VIEW, "ALTER TABLE t DROP note CASCADE", "filled anew"),
        ("", 'CREATE COLLATION plain FROM "C"; DROP TABLE t CASCADE', "CREATE COLLATION"),
        ("", "COMMENT ON LANGUAGE sql IS 'x'; DROP TABLE t CASCADE", "COMMENT"),
    ],
)
def test_a_drop_that_would_not_come_back_exactly_says_so_and_can_be_rescued(dsn, setup, script, reason):
    with suppress(psycopg.errors.UniqueViolation):
        run(dsn, setup)
    values = "SELECT id, note FROM t ORDER BY id"
    before = rows(dsn, values)
    handle = act(dsn, script)
    assert value(dsn, "SELECT tier FROM undodb.history WHERE handle = %s", [handle]) == "irreversible"
    with pytest.raises(undodb.NotUndoable, match=reason):
        undo(dsn, handle)
    assert reason in str(undo(dsn, handle, "skip")["skipped"])
    assert rows(dsn, values) == before


@pytest.mark.parametrize(
    "script",
    [
        "GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC; DROP TABLE child",
        "DROP TABLE child; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC",
        "CREATE EXTENSION citext; DROP TABLE child",
        "DROP TABLE t CASCADE; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC",
    ],
)
def test_what_is_done_wholesale_beside_a_drop_is_undone_too(server, dsn, script):
    run(dsn, "CREATE FUNCTION one() RETURNS int RETURN 1")
    before = loose_dump(server, dsn)
    undo(dsn, act(dsn, script))
    assert loose_dump(server, dsn) == before


def test_a_concurrent_statement_that_is_cut_off_does_not_say_reversible(agent, dsn):
    conn = agent(dsn)
    pid = conn.info.backend_pid
    with ThreadPoolExecutor() as pool, psycopg.connect(dsn) as writer:
        writer.execute("LOCK t IN ROW EXCLUSIVE MODE")
        building = pool.submit(conn.execute, "CREATE INDEX CONCURRENTLY i ON t (n)")
        while not (building.done() or value(dsn, "SELECT pg_blocking_pids(%s)", [pid])):
            pass
        run(dsn, "SELECT pg_terminate_backend(%s)", [pid])
        assert isinstance(building.exception(), psycopg.OperationalError)
    assert rows(dsn, "SELECT tier, undo_until FROM undodb.history") == [("irreversible", None)]
    with pytest.raises(undodb.NotUndoable, match="cut off"):
        undo(dsn, value(dsn, LATEST))


def test_an_extension_that_is_already_there_asks_nobody(agent, dsn):
    conn, statement = agent(dsn), "CREATE EXTENSION IF NOT EXISTS citext"
    run(dsn, statement)
    assert conn.execute(statement).action is None
    conn.undo(conn.execute(f"{statement}; CREATE TABLE u (name citext)").action.handle)
