"""The undos that people ask for, and what they are told when one is refused."""

import re
from datetime import UTC, datetime

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from tests.support.harness import act, connect, rows, run, snapshot, undo, value
from tests.support.undo_support import act_on, contents, refused, undo_on

SHOP = """
    CREATE TABLE item (id int PRIMARY KEY, name text UNIQUE, price int);
    CREATE TABLE line (id int PRIMARY KEY, item int REFERENCES item ON DELETE CASCADE);
    INSERT INTO item VALUES (1, 'mug', 10), (2, 'cup', 20), (3, 'pot', 30); INSERT INTO line VALUES (1, 1);
    GRANT ALL ON item, line TO @ann, @bob
"""
ITEMS = [(1, "mug", 10), (2, "cup", 20), (3, "pot", 30)]


@pytest.fixture
def dsn(lab):
    return lab.build(SHOP)


def items(dsn):
    return rows(dsn, "SELECT * FROM item ORDER BY id")


def history(dsn):
    return rows(dsn, "SELECT * FROM undodb.history ORDER BY created_at")


def undone_by(dsn, handle):
    return value(dsn, "SELECT undone_by FROM undodb.history WHERE handle = %s", [handle])


def undo_since(dsn, actor, since="-infinity", until=None):
    return value(dsn, "SELECT undodb.undo_since(%s, %s, %s)", [actor, since, until])


def test_a_second_undo_changes_nothing(dsn):
    handle = act(dsn, "DELETE FROM item WHERE id = 1")
    first = undo(dsn, handle)
    assert first == {"status": "undone", "handle": undone_by(dsn, handle), "rows": 2}
    steps = history(dsn)
    assert undo(dsn, handle) == {"status": "already_undone", "handle": None, "rows": 0}
    assert (items(dsn), history(dsn)) == (ITEMS, steps)


def test_a_chain_of_redos_alternates(dsn):
    original = handle = act(dsn, "UPDATE item SET price = price + 1")
    states = [items(dsn), ITEMS]
    for n in range(1, 6):
        handle = undo(dsn, handle)["handle"]
        assert items(dsn) == states[n % 2]
        assert (undone_by(dsn, original) is not None) == bool(n % 2)


def test_an_inverse_applies_once_whichever_handle_asks(lab):
    dsn = lab.build("CREATE TABLE t (n int); INSERT INTO t VALUES (1)")
    handle = act(dsn, "INSERT INTO t VALUES (1)")
    redo = undo(dsn, undo(dsn, handle)["handle"])["handle"]
    assert undo(dsn, handle)["status"] == "undone"
    assert undo(dsn, redo)["status"] == "already_undone"
    assert rows(dsn, "TABLE t") == [(1,)]


def test_a_redo_does_not_repoint_a_later_child(dsn):
    back = undo(dsn, act(dsn, "DELETE FROM line; UPDATE item SET id = id - 1"))["handle"]
    run(dsn, "INSERT INTO line VALUES (7, 2)")
    with refused("UD001", "pass to another row"):
        undo(dsn, back)


def test_a_later_child_is_not_repointed_once_its_history_is_erased(dsn):
    handle = act(dsn, "DELETE FROM line; UPDATE item SET id = id - 1")
    run(dsn, "INSERT INTO line VALUES (7, 2)")
    run(dsn, """SELECT undodb.forget('line', '{"id": 7}')""")
    with refused("UD001", "pass to another row"):
        undo(dsn, handle)


@pytest.mark.parametrize(
    ("stop", "resume"),
    [
        ("SELECT undodb.untrack('line')", "SELECT undodb.track('line')"),
        ("SELECT undodb.exempt('@ann')", "SELECT undodb.unexempt('@ann')"),
        ("ALTER TABLE line DISABLE TRIGGER USER", "ALTER TABLE line ENABLE TRIGGER USER"),
    ],
)
def test_a_child_that_came_unrecorded_is_not_repointed(lab, dsn, stop, resume):
    handle = act(dsn, "DELETE FROM line; UPDATE item SET id = id - 1")
    run(dsn, lab.named(stop))
    run(lab.dsn_of(lab.ann), "INSERT INTO line VALUES (7, 2)")
    run(dsn, lab.named(resume))
    with refused("UD001", "pass to another row"):
        undo(dsn, handle)


def test_a_redo_repoints_no_child_once_the_action_is_purged(dsn):
    handle = act(dsn, "DELETE FROM line; UPDATE item SET id = id - 1")
    back = undo(dsn, handle)["handle"]
    run(dsn, "UPDATE undodb.actions SET created_at = '2000-01-01' WHERE handle = %s", [handle])
    assert value(dsn, "SELECT undodb.purge()") == 1
    later = act(dsn, "INSERT INTO line VALUES (7, 2)")
    with refused("UD001", "pass to another row"):
        undo(dsn, back)
    undo(dsn, later)
    assert undo(dsn, back)["status"] == "undone"


def test_an_action_with_no_net_effect(dsn):
    handle = act(dsn, "INSERT INTO item VALUES (4); DELETE FROM item WHERE id = 4")
    run(dsn, "INSERT INTO item VALUES (4)")
    assert undo(dsn, handle)["status"] == "undone"
    assert len(items(dsn)) == 4


def test_a_transactions_handle_takes_what_is_left_of_it(dsn):
    with connect(dsn) as conn, conn.transaction():
        handles = [act_on(conn, f"UPDATE item SET price = {n} WHERE id >= {n}") for n in (1, 2, 3)]
    undo(dsn, handles[2])
    whole = value(dsn, "SELECT transaction FROM undodb.history WHERE handle = %s", [handles[0]])
    result = undo(dsn, whole)
    assert items(dsn) == ITEMS
    assert [undone_by(dsn, handle) == result["handle"] for handle in handles] == [True, True, False]
    assert undo(dsn, whole)["status"] == "already_undone"


def test_undos_inside_the_transaction_that_wrote(lab):
    dsn = lab.build("""
        CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE log (op text);
        CREATE TABLE c (id int REFERENCES t DEFERRABLE INITIALLY DEFERRED);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
          'BEGIN INSERT INTO log VALUES (TG_OP); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER note AFTER INSERT OR DELETE ON c DEFERRABLE INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION note()""")
    with connect(dsn) as conn, conn.transaction():
        empty = contents(conn)
        first = act_on(conn, "INSERT INTO t VALUES (1)")
        second = act_on(conn, "INSERT INTO c VALUES (1)")
        undo_on(conn, second)
        undo_on(conn, first)
        assert contents(conn) == empty
        last = act_on(conn, "INSERT INTO c VALUES (2); INSERT INTO t VALUES (2)")  # deferred as before
        assert contents(conn)["public.log"] == []
    assert rows(dsn, "TABLE log") == [("INSERT",)]
    undo(dsn, last)
    assert snapshot(dsn) == empty


def test_a_write_after_an_undo_is_an_action_of_its_own(dsn):
    handle = act(dsn, "DELETE FROM line")
    with connect(dsn) as conn, conn.transaction():
        back = undo_on(conn, handle)["handle"]
        conn.execute("UPDATE item SET price = 0")
    undo(dsn, back)
    assert rows(dsn, "TABLE line") == []
    assert {price for *_, price in items(dsn)} == {0}


def test_one_statement_undoes_many(dsn):
    for n in range(3):
        act(dsn, f"UPDATE item SET price = {n}; DELETE FROM line", "bot")
    run(dsn, "SELECT undodb.undo(handle) FROM (SELECT * FROM undodb.history WHERE actor = 'bot'"
             " ORDER BY created_at DESC OFFSET 0) newest")  # fmt: skip
    assert items(dsn) == ITEMS


@pytest.mark.parametrize("migration", ["DROP price", "ALTER price TYPE int USING price * 100"])
def test_an_undo_whose_snapshot_predates_a_migration_must_be_retried(dsn, migration):
    handle = act(dsn, "DELETE FROM item WHERE id = 3")
    with connect(dsn) as conn:
        conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        run(dsn, f"ALTER TABLE item {migration}")
        with refused("40001", "new transaction"):
            undo_on(conn, handle)


def test_an_undo_dies_with_its_transaction(dsn):
    handle = act(dsn, "DELETE FROM item")
    with connect(dsn) as conn, conn.transaction(force_rollback=True):
        undo_on(conn, handle)
    assert (items(dsn), undone_by(dsn, handle)) == ([], None)


def test_an_undo_leaves_the_session_as_it_was(dsn):
    handle = act(dsn, "DELETE FROM line; UPDATE item SET id = id - 1; DELETE FROM item WHERE id = 0")
    state = "SELECT ARRAY(SELECT (name, setting)::text FROM pg_settings WHERE name !~ '^(undodb|plpgsql)'), "
    state += "ARRAY(SELECT relname FROM pg_class WHERE relpersistence = 't')"
    with connect(dsn) as conn, conn.transaction():
        conn.execute("SET LOCAL lock_timeout = '7s'")
        before = conn.execute(state).fetchone()
        undo_on(conn, handle)
        assert conn.execute(state).fetchone() == before


def test_undo_since_takes_one_actors_work_in_a_period(dsn):
    act(dsn, "UPDATE item SET price = 11 WHERE id = 1", "bot")
    since = value(dsn, "SELECT clock_timestamp()")
    act(dsn, "UPDATE item SET price = 12 WHERE id = 1", "bot")
    act(dsn, "UPDATE item SET price = 21 WHERE id = 2", "person")
    undo(dsn, act(dsn, "DELETE FROM line", "bot"))
    act(dsn, "DELETE FROM item WHERE id = 1", "bot")
    until = value(dsn, "SELECT clock_timestamp()")
    act(dsn, "UPDATE item SET price = 31 WHERE id = 3", "bot")
    damaged = snapshot(dsn)

    result = undo_since(dsn, "bot", since, until)
    assert result["status"] == "undone"
    assert items(dsn) == [(1, "mug", 11), (2, "cup", 21), (3, "pot", 31)]
    assert rows(dsn, "TABLE line") == [(1, 1)]
    undo(dsn, result["handle"])
    assert snapshot(dsn) == damaged


def test_undo_since_counts_the_actors_own_undos_once(lab):
    dsn = lab.build("CREATE TABLE t (n int); INSERT INTO t VALUES (1)")
    handle = act(dsn, "INSERT INTO t VALUES (1)", "bot")
    for _ in range(2):
        handle = act(dsn, f"SELECT undodb.undo('{handle}')", "bot")
    assert rows(dsn, "TABLE t") == [(1,), (1,)]
    undo_since(dsn, "bot")
    assert rows(dsn, "TABLE t") == [(1,)]


def test_undo_since_is_atomic(dsn):
    act(dsn, "DELETE FROM line", "bot")
    act(dsn, "UPDATE item SET price = 0 WHERE id = 1", "bot")
    act(dsn, "UPDATE item SET price = 5 WHERE id = 1", "person")
    act(dsn, "UPDATE item SET price = 6 WHERE id = 1", "bot")
    before = snapshot(dsn)
    with refused("UD001"):
        undo_since(dsn, "bot")
    assert snapshot(dsn) == before


def test_undo_since_merges_around_a_change_between_two_actions(dsn):
    for n in range(3):
        act(dsn, f"UPDATE item SET price = {n} WHERE id < 3", "bot")
        act(dsn, f"UPDATE item SET name = 'jug {n}' WHERE id = 1", "person")
    found = items(dsn)
    merge = "SELECT undodb.undo_since('bot', '-infinity', on_conflict => 'merge')"
    back = value(dsn, merge)["handle"]
    assert items(dsn) == [(1, "jug 2", 10), *ITEMS[1:]]
    undo(dsn, back)
    assert items(dsn) == found

    act(dsn, "UPDATE item SET price = 77 WHERE id = 2", "person")
    act(dsn, "UPDATE item SET price = 78 WHERE id = 2", "bot")
    found = items(dsn)
    with refused("UD001", "by person"):
        value(dsn, merge)
    assert items(dsn) == found


def test_undo_since_spans_a_migration_that_filled_a_column(dsn):
    act(dsn, "UPDATE item SET price = 1", "bot")
    run(dsn, "ALTER TABLE item ADD code uuid DEFAULT gen_random_uuid()")
    codes = rows(dsn, "SELECT code FROM item ORDER BY id")
    act(dsn, "UPDATE item SET price = 2", "bot")
    assert undo_since(dsn, "bot")["status"] == "undone"
    assert items(dsn) == [item + code for item, code in zip(ITEMS, codes, strict=True)]


def test_undo_since_lists_what_it_cannot_reverse(dsn):
    serializable = make_conninfo(dsn, options="-cdefault_transaction_isolation=serializable")
    lost = act(serializable, "TRUNCATE line", "bot")
    act(dsn, "DELETE FROM item", "bot")
    with refused("UD007", "irreversible"):
        undo(dsn, lost)
    result = undo_since(dsn, "bot")
    assert (result["status"], [entry["handle"] for entry in result["skipped"]]) == ("partial", [lost])
    assert items(dsn) == ITEMS


def test_undo_since_with_nothing_to_undo(dsn):
    with refused("UD003", "nobody has no action"):
        undo_since(dsn, "nobody")


def test_skip_leaves_changed_rows_and_lists_them(dsn):
    handle = act(dsn, "UPDATE item SET price = 0")
    act(dsn, "UPDATE item SET name = 'jug' WHERE id = 2; DELETE FROM item WHERE id = 3", "person")
    result = undo(dsn, handle, "skip")
    assert items(dsn) == [(1, "mug", 10), (2, "jug", 0)]
    assert (result["status"], result["rows"]) == ("partial", 1)
    assert sorted((row["key"]["id"], row["changed_by"]) for row in result["skipped"]) == [
        (2, "person"),
        (3, "person"),
    ]
    undo(dsn, result["handle"])
    assert items(dsn) == [(1, "mug", 0), (2, "jug", 0)]


def test_skip_does_not_bring_back_the_old_version_of_a_row_that_it_leaves(dsn):
    handle = act(dsn, "UPDATE item SET id = id + 10, name = name || '!' WHERE id > 1")
    run(dsn, "UPDATE item SET price = 1 WHERE id = 12")
    undo(dsn, handle, "skip")
    assert items(dsn) == [ITEMS[0], ITEMS[2], (12, "cup!", 1)]


def test_skip_leaves_out_the_children_of_a_skipped_parent(dsn):
    handle = act(dsn, "DELETE FROM item WHERE id < 3")
    run(dsn, "INSERT INTO item VALUES (9, 'mug')")
    result = undo(dsn, handle, "skip")
    assert [row["table_name"] for row in result["skipped"]] == ["public.item", "public.line"]
    assert items(dsn) == [*ITEMS[1:], (9, "mug", None)]


def test_skip_among_identical_rows(lab):
    dsn = lab.build("CREATE TABLE t (n int); INSERT INTO t VALUES (1), (1), (1)")
    handle = act(dsn, "UPDATE t SET n = 2")
    run(dsn, "UPDATE t SET n = 3 WHERE ctid = (SELECT min(ctid) FROM t)")
    assert len(undo(dsn, handle, "skip")["skipped"]) == 1
    assert rows(dsn, "SELECT n FROM t ORDER BY n") == [(1,), (1,), (3,)]


def test_skip_of_everything_leaves_the_handle_usable(dsn):
    handle = act(dsn, "UPDATE item SET price = 0 WHERE id = 1")
    run(dsn, "UPDATE item SET name = 'jug' WHERE id = 1")
    result = undo(dsn, handle, "skip")
    assert (result["status"], result["handle"], result["rows"]) == ("partial", None, 0)
    assert undo(dsn, handle, "merge")["status"] == "undone"


def test_merge_restores_only_the_columns_that_the_action_changed(dsn):
    handle = act(dsn, "UPDATE item SET price = NULL; UPDATE item SET id = 4 WHERE id = 3")
    run(dsn, "UPDATE item SET name = 'a \"b\", c' || id WHERE id > 1")
    undo(dsn, handle, "merge")
    assert items(dsn) == [ITEMS[0], (2, 'a "b", c2', 20), (3, 'a "b", c4', 30)]


@pytest.mark.parametrize(
    ("action", "later"),
    [
        ("UPDATE item SET price = 0", "UPDATE item SET price = 1 WHERE id = 2"),
        ("UPDATE item SET price = 0", "DELETE FROM item WHERE id = 2"),
        ("INSERT INTO item VALUES (4)", "UPDATE item SET price = 1 WHERE id = 4"),
    ],
)
def test_merge_overwrites_no_later_value(dsn, action, later):
    handle = act(dsn, action)
    run(dsn, later)
    before = snapshot(dsn)
    with refused("UD001"):
        undo(dsn, handle, "merge")
    assert snapshot(dsn) == before


@pytest.mark.parametrize("mode", ["force", "", None])
def test_there_is_no_other_mode(dsn, mode):
    with refused("22023", "no force"):
        undo(dsn, act(dsn, "DELETE FROM line"), mode)


def test_a_dry_run_leaves_no_trace(lab):
    dsn = lab.build("CREATE TABLE t (id serial); INSERT INTO t VALUES (DEFAULT), (DEFAULT)")
    handle = act(dsn, "TRUNCATE t RESTART IDENTITY")
    steps = history(dsn)
    result = value(dsn, "SELECT undodb.undo(%s, dry_run => true)", [handle])
    assert result == {"status": "undone", "handle": None, "rows": 2, "dry_run": True}
    assert (rows(dsn, "TABLE t"), history(dsn), value(dsn, "SELECT nextval('t_id_seq')")) == ([], steps, 1)


def test_a_sequence_is_never_wound_back(lab):
    dsn = lab.build("CREATE TABLE t (id serial); INSERT INTO t DEFAULT VALUES")
    handle = act(dsn, "TRUNCATE t RESTART IDENTITY")
    run(dsn, "SELECT setval('t_id_seq', 50)")
    undo(dsn, handle)
    assert value(dsn, "SELECT nextval('t_id_seq')") == 51


def test_conflicts_lists_every_row_and_changes_nothing(dsn):
    handle = act(dsn, "UPDATE item SET price = 0; INSERT INTO item VALUES (4)")
    query = "SELECT table_name, key, changed_by FROM undodb.conflicts(%s) ORDER BY key"
    before = snapshot(dsn)
    assert rows(dsn, query, [handle]) == []
    assert snapshot(dsn) == before
    act(dsn, "UPDATE item SET price = 1 WHERE id = 2", "kim")
    act(dsn, "INSERT INTO line VALUES (2, 4)", "lee")
    assert rows(dsn, query, [handle]) == [
        ("public.item", {"id": 2}, "kim"),
        ("public.item", {"id": 4}, "lee"),
    ]


def test_a_conflict_says_where_who_and_when(dsn):
    handle = act(dsn, "UPDATE item SET price = 0")
    later = act(dsn, "UPDATE item SET price = 1 WHERE id > 1", "kim")
    with refused(
        "UD001", r'public.item \{"id": [23]\}: the row was changed later \(by kim at .*1 more'
    ) as caught:
        undo(dsn, handle)
    said = datetime.fromisoformat(re.search(r" at (.*?)\)", str(caught.value))[1])
    at = value(dsn, "SELECT created_at FROM undodb.history WHERE handle = %s", [later])
    assert said == at.astimezone(UTC).replace(microsecond=0)


def test_a_conflict_shows_no_value_that_the_caller_may_not_select(lab):
    dsn = lab.build("CREATE TABLE t (id text PRIMARY KEY, n int); INSERT INTO t VALUES ('secret', 1);"
                    "GRANT UPDATE ON t TO @ann")  # fmt: skip
    handle = act(lab.dsn_of(lab.ann), "UPDATE t SET n = 2")
    run(dsn, "UPDATE t SET n = 3")
    with connect(lab.dsn_of(lab.ann)) as conn:
        said = []
        conn.add_notice_handler(
            lambda notice: said.append(f"{notice.message_primary} {notice.message_detail}")
        )
        conn.execute(
            "SET client_min_messages = debug5; SET debug_print_plan = on; SET debug_pretty_print = off"
        )
        with refused("UD001") as caught:
            undo_on(conn, handle)
    told = " ".join([*said, str(caught.value)])
    assert "secret" not in told
    assert " ".join(map(str, b"secret")) not in told  # as a plan prints a constant


def test_a_conflict_clears_when_the_later_change_is_undone(dsn):
    handle = act(dsn, "UPDATE item SET price = 0")
    undo(dsn, act(dsn, "DELETE FROM item"))
    undo(dsn, handle)
    assert items(dsn) == ITEMS


def test_after_the_window_only_an_operator_may_undo(lab, dsn):
    run(dsn, "SELECT undodb.set_policy('undo_window', '0')")
    handle = act(lab.dsn_of(lab.ann), "DELETE FROM item")
    with refused("UD002", "An operator can still"):
        undo(lab.dsn_of(lab.ann), handle)
    undo(dsn, handle)
    assert items(dsn) == ITEMS


@pytest.mark.parametrize("handle", ["00000000-0000-4000-8000-000000000000", "nonsense", "", None])
def test_an_unknown_handle(dsn, handle):
    with refused("UD003"):
        value(dsn, "SELECT undodb.undo(%s::text)", [handle])


def test_another_roles_handle_is_unknown(lab, dsn):
    handle = act(lab.dsn_of(lab.ann), "DELETE FROM item", "bot")
    with refused("UD003"):
        undo(lab.dsn_of(lab.bob), handle)
    with refused("UD003"):
        undo_since(lab.dsn_of(lab.bob), "bot")
    undo(lab.dsn_of(lab.ann), f" {handle.upper()}")
    assert items(dsn) == ITEMS


def test_erased_rows_cannot_be_undone(dsn):
    handle = act(dsn, "DELETE FROM item")
    run(dsn, """SELECT undodb.forget('item', '{"id": 2}')""")
    with refused("UD007", "erased"):
        undo(dsn, handle)


HOSTILE = """
    SET DateStyle = 'German, YMD'; SET IntervalStyle = sql_standard; SET TimeZone = 'Asia/Kathmandu';
    SET extra_float_digits = -15; SET bytea_output = escape; SET array_nulls = off; SET xmloption = document;
    SET standard_conforming_strings = off; SET backslash_quote = off; SET quote_all_identifiers = on;
    SET transform_null_equals = on; SET row_security = off; SET check_function_bodies = off;
    SET enable_nestloop = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_sort = off;
    SET plan_cache_mode = force_generic_plan; SET default_tablespace = ''; SET lock_timeout = 1;
    SET client_encoding = LATIN1; SET undodb.action = '(0,1)'; SET constraint_exclusion = on;
    CREATE TEMP TABLE t (n int); CREATE TEMP TABLE pg_class (n int); CREATE TYPE pg_temp.text AS ENUM ();
    SET search_path = pg_temp
"""


@pytest.mark.parametrize("on_conflict", ["fail", "skip", "merge"])
@pytest.mark.parametrize("owner", ["CURRENT_USER", "@ann"])
def test_the_undoers_settings_do_not_matter(lab, on_conflict, owner):
    dsn = lab.build(rf"""
        CREATE TABLE t (id text PRIMARY KEY, d date, i interval, z timestamptz, f float8, b bytea, a text[],
                        x xml, r regclass, "a\b" int);
        INSERT INTO t SELECT id, '2024-02-03', '-1 day -2 hours', '2024-01-01Z', 0.1::float8 + 0.2, '\x00ff',
                             '{{NULL,"NULL"}}', 'a<b/>', 't' FROM unnest(ARRAY['☃\', 'b']) id;
        ALTER TABLE t OWNER TO {owner}""")
    handle = act(
        dsn, "UPDATE t SET d = NULL, i = NULL, z = NULL, f = 0, b = NULL, a = NULL, x = NULL, r = NULL"
    )
    if on_conflict != "fail":
        run(dsn, r"""UPDATE t SET "a\b" = 1 WHERE id = 'b'""")
    with connect(dsn) as conn:
        conn.execute(HOSTILE)
        conn.execute(f"SELECT undodb.undo('{handle}', '{on_conflict}')")
    restored = r'2024-02-03,"-1 days -02:00:00","2024-01-01 00:00:00+00",0.30000000000000004,"\\x00ff",'
    restored += '"{NULL,""NULL""}",a<b/>,t,'
    with connect(dsn, options="-cTimeZone=UTC") as conn:
        assert [restored in image for image in contents(conn)["public.t"]] == [True, on_conflict != "skip"]


def test_an_undo_will_not_run_with_foreign_keys_off(dsn):
    handle = act(dsn, "DELETE FROM line")
    run(dsn, "DELETE FROM item")
    with refused("UD005", "session_replication_role"):
        run(dsn, f"SET session_replication_role = replica; SELECT undodb.undo('{handle}')")


def test_without_counters_no_cascade_reaches_an_untracked_table(dsn):
    handle = act(dsn, "INSERT INTO item VALUES (4)")
    run(dsn, "SELECT undodb.untrack('line'); INSERT INTO line VALUES (2, 4)")
    with refused("UD001", "refers to it"):
        run(dsn, f"SET track_counts = off; SELECT undodb.undo('{handle}')")


@pytest.mark.parametrize(
    "level", [psycopg.IsolationLevel.REPEATABLE_READ, psycopg.IsolationLevel.SERIALIZABLE]
)
class TestUnderOneSnapshot:
    @pytest.fixture
    def conn(self, dsn, level):
        with psycopg.connect(dsn) as conn:
            conn.isolation_level = level
            yield conn

    def test_it_is_exact(self, dsn, conn):
        before = snapshot(dsn)
        undo_on(conn, act(dsn, "DELETE FROM item WHERE id = 1; UPDATE item SET price = 0"))
        conn.commit()
        assert snapshot(dsn) == before

    @pytest.mark.parametrize(
        "unseen",
        [
            "UPDATE item SET price = 1 WHERE id = 4",
            "INSERT INTO line VALUES (2, 4)",
            "INSERT INTO item VALUES (9, 'cup')",
            "SELECT undodb.undo('{}')",
            "ALTER TABLE item ADD note text; UPDATE item SET note = 'theirs'",
        ],
    )
    def test_work_that_it_cannot_see_is_safe(self, dsn, conn, unseen):
        handle = act(dsn, "DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (4)")
        conn.execute("SELECT 1")
        run(dsn, unseen.format(handle))
        before = snapshot(dsn)
        with pytest.raises(psycopg.Error) as caught:
            undo_on(conn, handle)
        conn.rollback()
        assert caught.value.sqlstate in {"40001", "UD001"}
        assert snapshot(dsn) == before

    def test_moving_a_key_is_refused(self, dsn, conn):
        handle = act(dsn, "DELETE FROM line; UPDATE item SET id = id - 1")
        with refused("UD005", "READ COMMITTED"):
            undo_on(conn, handle)
