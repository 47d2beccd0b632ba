"""Partial undos, column kinds, cascade and rewind, where the oracle's few tables do not reach."""

import threading
from contextlib import suppress

import psycopg
import pytest

import undodb
from tests.support.clients import dump, psql
from tests.support.harness import act, as_role, connect, rows, run, snapshot, undo, value

SHOP = """
    CREATE TABLE item (id int PRIMARY KEY, price int, stock int CHECK (stock >= 0), "updatedAt" timestamptz);
    CREATE TABLE sale (id int PRIMARY KEY, item int REFERENCES item, code text UNIQUE);
    INSERT INTO item SELECT n, n * 10, 5, '2020-01-01Z' FROM generate_series(1, 3) n;
    GRANT ALL ON item, sale TO PUBLIC
"""
TENANTS = """
    CREATE TABLE doc (id int PRIMARY KEY, tenant text, body text); GRANT ALL ON doc TO PUBLIC;
    ALTER TABLE doc ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON doc USING (tenant = current_user)
"""
ITEMS = "SELECT id, price, stock FROM item ORDER BY id"


@pytest.fixture
def dsn(installed):
    return installed(SHOP)


def state(dsn, handle):
    return value(dsn, "SELECT state FROM undodb.history WHERE handle = %s", [handle])


def now(dsn):
    return value(dsn, "SELECT clock_timestamp()")


def since(dsn, start, mode):
    return value(dsn, "SELECT undodb.undo_since('bot', %s, NULL, %s)", [start, mode])


def conflict(dsn, handle, mode="fail"):
    with pytest.raises(undodb.Conflict) as caught:
        undo(dsn, handle, mode)
    return caught.value


def test_a_conflict_names_the_column_its_values_the_action_and_the_way_on(dsn):
    handle = act(dsn, "UPDATE item SET price = 0 WHERE id = 1")
    restocked = act(dsn, """UPDATE item SET stock = 9, "updatedAt" = now() WHERE id = 1""", "kim")
    [found] = conflict(dsn, handle).conflicts
    assert (found.column, found.action, found.next) == ("stock", restocked, "merge")
    repriced = act(dsn, "UPDATE item SET price = 7 WHERE id = 1", "lee")
    act(dsn, "UPDATE item SET stock = 8 WHERE id = 1", "kim")
    for mode in ("fail", "merge"):
        error = conflict(dsn, handle, mode)
        [found] = error.conflicts
        assert (found.column, found.before, found.after, found.present) == ("price", 10, 0, 7)
        assert (found.action, found.changed_by) == (repriced, "lee")
        assert f"SELECT undodb.undo('{handle}', 'cascade')" in str(error)
    run(dsn, "SELECT undodb.mask('item', 'price')")
    assert 'price was "***", became "***", and is "***" now' in str(conflict(dsn, handle))


def test_a_spent_counter_is_skipped_alone_and_can_be_undone_later(dsn):
    run(dsn, "SELECT undodb.set_column('item', 'stock', 'counter')")
    handle = act(dsn, "UPDATE item SET stock = stock + 100")
    run(dsn, "UPDATE item SET stock = stock - CASE id WHEN 1 THEN 104 ELSE 1 END")
    [skipped] = undo(dsn, handle, "merge_or_skip")["skipped"]
    assert (skipped["key"], skipped["present"], "item_stock_check" in skipped["reason"]) == (
        {"id": 1},
        1,
        True,
    )
    run(dsn, "UPDATE item SET stock = stock + 200 WHERE id = 1")
    assert undo(dsn, handle, "merge")["status"] == "undone"
    assert rows(dsn, "SELECT stock FROM item ORDER BY id") == [(101,), (4,), (4,)]


def test_a_merge_of_several_batches_needs_no_work_tables(installed):
    dsn = installed("""
        CREATE TABLE note (id int PRIMARY KEY, title text, body text, updated_at timestamptz);
        INSERT INTO note SELECT n, 'a,"' || n, 'b', '2020-01-01Z' FROM generate_series(1, 2500) n""")
    handle = act(dsn, "UPDATE note SET title = 'wrong', updated_at = now()")
    run(dsn, "UPDATE note SET body = 'c,' || id, updated_at = '2021-01-01Z' WHERE id % 2 = 0")
    with connect(dsn) as conn:
        conn.execute("SELECT undodb.undo(%s::text, 'merge')", [handle])
        assert conn.execute("SELECT pg_my_temp_schema()").fetchone() == (0,)
    wanted = """title = 'a,"' || id AND body = CASE id % 2 WHEN 0 THEN 'c,' || id ELSE 'b' END
                AND updated_at = CASE id % 2 WHEN 0 THEN timestamptz '2021-01-01Z' ELSE '2020-01-01Z' END"""
    assert value(dsn, f"SELECT count(*) FROM note WHERE {wanted}") == 2500


def test_a_merge_goes_by_the_net_change_of_a_row_that_was_updated_twice(dsn):
    update = """UPDATE item SET price = 0, "updatedAt" = '{}Z' WHERE id = 1;"""
    handle = act(dsn, update.format("2021-01-01") + update.format("2022-01-01"))
    run(dsn, update.format("2021-01-01"))
    undo(dsn, handle, "merge")
    assert rows(dsn, """SELECT price, "updatedAt" = '2021-01-01Z' FROM item WHERE id = 1""") == [(10, True)]


def test_merging_by_column_leaves_only_what_was_overwritten(dsn):
    handle = act(dsn, "UPDATE item SET price = 0, stock = 0")
    later = act(dsn, "UPDATE item SET price = 7 WHERE id = 1")
    [skipped] = undo(dsn, handle, "merge_by_column")["skipped"]
    assert (skipped["column"], rows(dsn, ITEMS)[:2]) == ("price", [(1, 7, 5), (2, 20, 5)])
    undo(dsn, later, "merge")
    assert (undo(dsn, handle)["status"], rows(dsn, ITEMS)[0]) == ("undone", (1, 10, 5))


def test_a_kind_follows_its_column_through_a_rename_and_a_restore(server, dsn, new_database):
    run(dsn, "SELECT undodb.set_column('item', 'stock', 'counter')")
    run(
        dsn,
        "ALTER TABLE item DROP price; ALTER TABLE item RENAME stock TO shelf; ALTER TABLE item ADD stock int",
    )
    restored = new_database()
    psql(server, restored, dump(server, dsn))
    for each in (dsn, restored):
        assert rows(each, "SELECT column_name, kind FROM undodb.column_kinds()") == [
            ("shelf", "counter"),
            ("updatedAt", "bookkeeping"),
        ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("set_column('sale', 'code', 'counter')", "would not be exact"),
        ("set_column('item', 'id', 'counter')", "in the key"),
        ("set_column('item', 'stock', 'sum')", "plain, bookkeeping or counter"),
        ("undo_only(%(handle)s, 'nothing')", "No single table"),
        ("undo_only(%(handle)s, 'item', '{prize}')", "never had a column 'prize'"),
        ("undo_only(%(handle)s, 'sale')", "did not change that table"),
        ("rewind(now() + interval '1 hour')", "in the past"),
        ("rewind(now(), NULL, '{\"id\": 1}')", "needs its table"),
    ],
)
def test_bad_input_names_its_cause(dsn, call, cause):
    with pytest.raises(psycopg.Error, match=cause):
        run(dsn, f"SELECT undodb.{call}", {"handle": act(dsn, "UPDATE item SET price = 0")})


def test_a_constraint_keeps_back_only_the_older_change_of_a_row(dsn):
    start = now(dsn)
    made = act(dsn, "INSERT INTO item VALUES (4, 40, 1)", "bot")
    changed = act(dsn, "UPDATE item SET price = 0 WHERE id = 4", "bot")
    run(dsn, "INSERT INTO sale VALUES (1, 4)")
    assert since(dsn, start, "skip")["status"] == "partial"
    assert (rows(dsn, ITEMS)[-1], state(dsn, made), state(dsn, changed)) == (
        (4, 40, 1),
        "in_effect",
        "undone",
    )


def test_a_row_whose_key_moved_is_skipped_whole(dsn):
    start = now(dsn)
    act(dsn, "UPDATE item SET price = 0", "bot")
    act(dsn, "UPDATE item SET id = 9 WHERE id = 1", "bot")
    run(dsn, "UPDATE item SET stock = 1 WHERE id = 9")
    since(dsn, start, "skip")
    assert rows(dsn, ITEMS) == [(2, 20, 5), (3, 30, 5), (9, 0, 1)]
    assert since(dsn, start, "merge")["status"] == "undone"
    assert rows(dsn, ITEMS) == [(1, 10, 1), (2, 20, 5), (3, 30, 5)]


def test_many_actions_on_one_busy_row_are_merged_in_one_piece(dsn):
    run(dsn, "SELECT undodb.set_column('item', 'stock', 'counter')")
    start = now(dsn)
    with connect(dsn) as conn:
        for _ in range(100):
            conn.execute(
                "SELECT undodb.begin_action('bot'); UPDATE item SET stock = stock + 5, price = price + 1"
            )
            conn.execute("UPDATE item SET stock = stock + 1")
    assert since(dsn, start, "merge")["status"] == "undone"
    assert rows(dsn, ITEMS) == [(1, 10, 105), (2, 20, 105), (3, 30, 105)]


def test_undos_that_build_on_each_other_come_off_newest_first(dsn):
    handle = act(dsn, "UPDATE item SET price = 0")
    first = value(dsn, """SELECT undodb.undo_only(%s, 'item', row_key => '{"id": 1}')""", [handle])
    assert (first["status"], state(dsn, handle)) == ("partial", "partly_undone")
    rest = undo(dsn, handle)["handle"]
    assert "later undo" in str(conflict(dsn, first["handle"]))
    undo(dsn, rest)
    undo(dsn, first["handle"])
    assert (state(dsn, handle), value(dsn, "SELECT sum(price) FROM item")) == ("in_effect", 0)


def test_an_action_is_partly_undone_while_its_undo_is(dsn):
    handle = act(dsn, "UPDATE item SET price = 0")
    undone = undo(dsn, handle)["handle"]
    run(dsn, "UPDATE item SET stock = 1 WHERE id = 1")
    undo(dsn, undone, "skip")
    assert state(dsn, handle) == state(dsn, undone) == "partly_undone"
    assert "only in part" in str(conflict(dsn, handle, "merge"))
    undo(dsn, undone, "merge")
    assert (state(dsn, handle), undo(dsn, handle, "merge")["status"]) == ("in_effect", "undone")


def test_an_old_value_comes_back_past_its_domains_unvalidated_check(installed):
    dsn = installed("""CREATE DOMAIN small AS int; CREATE TABLE t (n small); INSERT INTO t VALUES (99);
                       ALTER DOMAIN small ADD CHECK (VALUE < 10) NOT VALID""")
    undo(dsn, act(dsn, "UPDATE t SET n = 1"))
    assert value(dsn, "TABLE t") == 99
    with pytest.raises(psycopg.errors.CheckViolation):
        run(dsn, "INSERT INTO t VALUES (99)")


def test_an_old_row_comes_back_past_an_inherited_unvalidated_check(installed):
    dsn = installed("""CREATE TABLE t (n int); CREATE TABLE child () INHERITS (t);
                       CREATE TABLE p (n int) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF p DEFAULT;
                       INSERT INTO child VALUES (99); INSERT INTO p VALUES (99);
                       ALTER TABLE t ADD CHECK (n < 10) NOT VALID;
                       ALTER TABLE p ADD CHECK (n < 10) NOT VALID""")
    for table in ("child", "part"):
        undo(dsn, act(dsn, f"DELETE FROM {table}"))
        assert value(dsn, f"TABLE {table}") == 99
        with pytest.raises(psycopg.errors.CheckViolation):
            run(dsn, f"INSERT INTO {table} VALUES (99)")


def test_forget_reaches_what_an_undo_left(dsn):
    handle = act(dsn, "INSERT INTO sale VALUES (1, 1, 'secret'), (2, 1, 'other')")
    run(dsn, """SELECT undodb.undo_only(%s, 'sale', row_key => '{"id": 2}')""", [handle])
    assert value(dsn, "SELECT count(*) FROM undodb.remainders") == 1
    run(dsn, """SELECT undodb.forget('sale', '{"id": 1}')""")
    assert value(dsn, "SELECT count(*) FROM undodb.remainders") == 0


def test_an_agent_takes_back_one_column_through_the_wrapper(agent, dsn):
    conn = agent(dsn)
    handle = conn.execute("UPDATE item SET price = 0, stock = 0 WHERE id < 3").action.handle
    assert conn.undo_only(handle, "item", columns=["price"], row_key={"id": 2}).status == "partial"
    assert rows(dsn, ITEMS)[:2] == [(1, 0, 0), (2, 20, 0)]
    with pytest.raises(undodb.Refused):
        conn.undo(handle, "cascade")


def test_cascade_takes_what_is_in_the_way_and_nothing_else(dsn):
    handle = act(dsn, "INSERT INTO item VALUES (4, 40, 1)", "bot")
    sold = act(dsn, "INSERT INTO sale VALUES (1, 4, 'a'); UPDATE item SET stock = 0 WHERE id = 1", "kim")
    chain = [act(dsn, f"UPDATE item SET price = {n} WHERE id = 1", "lee") for n in range(8)]
    act(dsn, "UPDATE item SET price = 1 WHERE id = 2; UPDATE item SET price = price WHERE id = 4", "mo")
    before = snapshot(dsn)
    result = undo(dsn, handle, "cascade")
    assert [each["handle"] for each in result["dependants"]] == [sold, *chain]
    assert result["taken_from"] == {"kim": 1, "lee": 8}
    assert rows(dsn, ITEMS) == [(1, 10, 5), (2, 1, 5), (3, 30, 5)]
    undo(dsn, result["handle"])
    assert (snapshot(dsn), state(dsn, sold)) == (before, "in_effect")


def test_only_an_operator_takes_other_peoples_work(dsn, new_role):
    own = as_role(dsn, new_role())
    handle = act(own, "UPDATE item SET price = 0")
    for call in (f"undo('{handle}', 'cascade')", "rewind(now())", "set_column('item', 'stock', 'counter')"):
        with pytest.raises(undodb.Refused, match="operator"):
            run(own, f"SELECT undodb.{call}")


def test_rewind_refuses_a_stretch_that_was_not_recorded(dsn):
    start = now(dsn)
    run(
        dsn,
        "SELECT undodb.untrack('item'); UPDATE item SET price = 0 WHERE id = 1; SELECT undodb.track('item')",
    )
    act(dsn, "UPDATE item SET price = 0 WHERE id = 2; INSERT INTO sale VALUES (1, 1)")
    for table in (None, "item"):
        with pytest.raises(undodb.NotUndoable, match="not wholly recorded"):
            run(dsn, "SELECT undodb.rewind(%s, %s)", [start, table])
    assert value(dsn, "SELECT undodb.rewind(%s, 'sale')", [start])["status"] == "undone"


@pytest.mark.parametrize("table", [None, "item"])
def test_rewind_is_exact_across_a_merge(dsn, table):
    start, then = now(dsn), rows(dsn, ITEMS)
    handle = act(dsn, "UPDATE item SET price = 0; INSERT INTO sale VALUES (1, 1)")
    act(dsn, "UPDATE item SET stock = 1")
    undo(dsn, handle, "merge")
    assert value(dsn, "SELECT undodb.rewind(%s, %s)", [start, table])["status"] == "undone"
    assert (rows(dsn, ITEMS), state(dsn, handle)) == (then, "undone")


def test_a_row_whose_key_changed_is_not_rewound_halfway(dsn):
    start = now(dsn)
    for change in ("price = 1", "id = 9", "price = 2"):
        act(dsn, f"UPDATE item SET {change} WHERE id IN (1, 9)")
    with pytest.raises(undodb.Conflict, match=r"key has changed.*the whole table"):
        run(dsn, """SELECT undodb.rewind(%s, 'item', '{"id": 9}')""", [start])


def test_cascade_steps_over_work_that_was_merged_out(dsn):
    handle = act(dsn, "UPDATE item SET price = 0")
    merged = act(dsn, "UPDATE item SET stock = 0")
    later = act(dsn, """UPDATE item SET "updatedAt" = now()""")
    undo(dsn, merged, "merge")
    assert [each["handle"] for each in undo(dsn, handle, "cascade")["dependants"]] == [later]
    assert (rows(dsn, ITEMS)[0], state(dsn, merged)) == ((1, 10, 5), "undone")


@pytest.mark.parametrize("mode", ["merge_or_skip", "merge_by_column"])
@pytest.mark.parametrize(
    "later",
    [
        "DELETE FROM item WHERE id = 1; INSERT INTO item VALUES (1, 7, 600)",
        "UPDATE item SET id = 9 WHERE id = 1; UPDATE item SET id = 1, stock = 600 WHERE id = 2",
    ],
)
def test_a_merge_leaves_another_row_that_has_taken_the_key(dsn, later, mode):
    run(dsn, "SELECT undodb.set_column('item', 'stock', 'counter')")
    handle = act(dsn, "UPDATE item SET stock = stock + 500 WHERE id = 1")
    replaced = act(dsn, later)
    assert undo(dsn, handle, mode)["status"] == "partial"
    assert value(dsn, "SELECT stock FROM item WHERE id = 1") == 600
    undo(dsn, replaced)
    act(dsn, "UPDATE item SET stock = stock - 1")
    assert (undo(dsn, handle, mode)["status"], rows(dsn, ITEMS)[0]) == ("undone", (1, 10, 4))


def test_cascade_does_not_bring_back_a_mistake_that_was_merged_out(dsn):
    mistake, handle = act(dsn, "UPDATE item SET price = 0"), act(dsn, "UPDATE item SET stock = 0")
    undo(dsn, mistake, "merge")
    assert undo(dsn, handle, "cascade")["dependants"] == []
    assert (rows(dsn, ITEMS)[0], state(dsn, mistake)) == ((1, 10, 5), "undone")


@pytest.mark.parametrize(
    "call", ["undo(%s, 'merge')", "undo(%s, 'merge_by_column')", "undo_only(%s, 'doc', '{body}')"]
)
def test_no_merge_writes_a_row_that_row_security_has_given_to_another(installed, new_role, call):
    dsn, role = installed(TENANTS), new_role()
    run(dsn, "INSERT INTO doc VALUES (1, %s, 'old')", [role])
    handle = act(as_role(dsn, role), "UPDATE doc SET body = 'new'")
    run(dsn, "UPDATE doc SET tenant = 'another'")
    with suppress(undodb.Conflict):
        run(as_role(dsn, role), f"SELECT undodb.{call}", [handle])
    assert value(dsn, "SELECT body FROM doc") == "new"
    run(dsn, f"SELECT undodb.{call}", [handle])
    assert value(dsn, "SELECT body FROM doc") == "old"


def test_as_of_refuses_where_a_policy_reads_a_newer_column(installed, new_role):
    dsn, role = installed(TENANTS), new_role()
    start = now(dsn)
    run(dsn, "ALTER TABLE doc ADD is_open bool DEFAULT true; CREATE POLICY open ON doc USING (is_open)")
    run(dsn, "INSERT INTO doc VALUES (1, 'x', 'born later')")
    with pytest.raises(undodb.NotUndoable, match="is_open"):
        run(as_role(dsn, role), "SELECT * FROM undodb.as_of(NULL::doc, %s)", [start])


def test_rewind_goes_to_between_an_undo_and_its_redo(dsn):
    handle = act(dsn, "UPDATE item SET price = 0")
    undone = undo(dsn, handle)["handle"]
    moment, then = now(dsn), snapshot(dsn)
    undo(dsn, undone)
    undo(dsn, handle)
    act(dsn, "DELETE FROM item")
    run(dsn, "SELECT undodb.rewind(%s)", [moment])
    assert (snapshot(dsn), state(dsn, handle)) == (then, "undone")


@pytest.mark.parametrize(
    "call", ["undo(%(handle)s, 'merge')", "undo(%(handle)s, 'cascade')", "rewind(%(start)s)"]
)
def test_beside_a_racing_writer_exactly_the_listed_work_goes(dsn, call):
    start, done = now(dsn), threading.Event()
    handle = act(dsn, "UPDATE item SET price = 0", "bot")

    def sell():
        with connect(dsn) as conn:
            while not done.wait(0.02):
                conn.execute("UPDATE item SET stock = stock + 1 WHERE id = 1")

    writer = threading.Thread(target=sell)
    writer.start()
    try:
        run(dsn, "UPDATE item SET stock = stock + 1 WHERE id = 1")
        run(dsn, f"SELECT undodb.{call}", {"handle": handle, "start": start})
    finally:
        done.set()
        writer.join()
    standing = value(
        dsn, "SELECT count(*) FROM undodb.history WHERE statement ~ 'stock' AND state = 'in_effect'"
    )
    assert rows(dsn, ITEMS) == [(1, 10, 5 + standing), (2, 20, 5), (3, 30, 5)]
