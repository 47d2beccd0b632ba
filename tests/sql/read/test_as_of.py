"""A table as it was: right, or an error."""

import gzip
import json
import random

import psycopg
import pytest

from tests.released import history
from tests.support.clients import psql
from tests.support.harness import act, as_role, connect, prepare, rows, run, undo, value
from tests.test_released import released_roles  # noqa: F401
from undodb.admin.install import install

SHOP = """
CREATE TYPE mood AS ENUM ('glad', 'sad');
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE TABLE item (id int PRIMARY KEY, name text, price numeric(10, 2), stock positive, mood mood);
INSERT INTO item
VALUES (1, 'Teapot, "large"', 10.25, 1, 'glad'), (2, '', 20, 2, NULL), (3, NULL, 30, 3, 'sad');
CREATE TABLE visit (page text, detail json);
INSERT INTO visit VALUES ('a', '{}'), ('a', '{}'), ('a', '{}'), ('b', NULL);
CREATE TABLE event (id int, day int, note text, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
CREATE TABLE early PARTITION OF event FOR VALUES FROM (0) TO (10);
CREATE TABLE late (note text, day int NOT NULL, id int NOT NULL);
ALTER TABLE event ATTACH PARTITION late FOR VALUES FROM (10) TO (20);
INSERT INTO event VALUES (1, 1, 'one'), (2, 11, 'two');
CREATE TABLE city (id int PRIMARY KEY, name text);
CREATE TABLE capital (country text) INHERITS (city);
INSERT INTO city VALUES (1, 'Lyon');
INSERT INTO capital VALUES (1, 'Paris', 'France');
"""
TABLES = ("item", "visit", "event", "early", "late", "city", "capital")


@pytest.fixture
def dsn(installed):
    return installed(SHOP)


def now(dsn):
    return value(dsn, "SELECT clock_timestamp()")


def present(conn, table, columns="*"):
    return sorted(conn.execute(f"SELECT {columns} FROM {table}").fetchall(), key=repr)


def past(conn, table, moment, columns="*"):
    return present(conn, f"undodb.as_of(NULL::{table}, '{moment}')", columns)


def play(conn, steps):
    """Run each step as a transaction. "undo N" takes back step N."""
    handles = []
    for step in steps:
        with conn.transaction():
            if step.startswith("undo "):
                conn.execute("SELECT undodb.undo(%s)", [handles[int(step[5:])]])
            else:
                conn.execute(step)
            handles.append(conn.execute("SELECT undodb.current_handle()").fetchone()[0])
        yield conn.execute("SELECT clock_timestamp()").fetchone()[0]


def test_every_moment_of_a_mixed_history(dsn):
    steps = [
        "SELECT",
        "UPDATE item SET price = 0, name = E'a\\\\b,(c)' WHERE id < 3",
        "UPDATE item SET id = 5 - id WHERE id = 1; DELETE FROM item WHERE id = 2",
        "undo 2",
        "DELETE FROM visit WHERE ctid = '(0,1)'; INSERT INTO visit VALUES ('b', NULL), ('b', NULL)",
        "UPDATE event SET day = 20 - day - 1; INSERT INTO late VALUES ('three', 12, 3)",
        "UPDATE city SET name = upper(name); INSERT INTO capital VALUES (2, 'Rome', 'Italy')",
        "TRUNCATE item, visit, event, city",
        "undo 7",
        "UPDATE visit SET page = 'a'; DELETE FROM early",
    ]
    with connect(dsn) as conn:
        states = {moment: {t: present(conn, t) for t in TABLES} for moment in play(conn, steps)}
        assert len({repr(state) for state in states.values()}) == 8
        for moment, state in states.items():
            assert {table: past(conn, table, moment) for table in TABLES} == state


READABLE = {
    "renamed": ("ALTER TABLE item RENAME name TO title", "ALTER TABLE item RENAME title TO name"),
    "added": (
        "ALTER TABLE item ADD extra int DEFAULT 5",
        "UPDATE item SET extra = 6, price = 1 WHERE id = 1",
    ),
    "other dropped": ("ALTER TABLE item DROP stock", "DELETE FROM item WHERE id = 1"),
    "widened": ("ALTER TABLE item ALTER id TYPE bigint", "UPDATE item SET price = 2"),
    "dropped and restored": ("ALTER TABLE item DROP name", "UPDATE item SET price = 3", "undo 2"),
    "table dropped and restored": ("DROP TABLE item", "undo 2", "UPDATE item SET price = 4"),
    "enum rebuilt": (
        "CREATE TYPE mood2 AS ENUM ('sad', 'glad')",
        "ALTER TABLE item ALTER mood TYPE mood2 USING mood::text::mood2",
        "DROP TYPE mood; ALTER TYPE mood2 RENAME TO mood; UPDATE item SET price = 5",
    ),
    "recomputed": ("ALTER TABLE item ALTER price TYPE numeric(10, 2) USING price * 100", "DELETE FROM item"),
    "recomputed and undone": ("ALTER TABLE item ALTER price TYPE int USING price * 100", "undo 2"),
    "cut and widened again": (
        "ALTER TABLE item ALTER name TYPE varchar(3) USING name::varchar(3)",
        "ALTER TABLE item ALTER name TYPE text",
    ),
    "label added": ("ALTER TYPE mood ADD VALUE 'calm'", "UPDATE item SET mood = 'calm'"),
}


@pytest.mark.parametrize("steps", READABLE.values(), ids=READABLE)
def test_reads_through_a_schema_change(dsn, steps):
    columns = "id, name, price, mood"
    with connect(dsn) as conn:
        expected = present(conn, "item", columns)
        start, *_ = play(conn, ["SELECT", "UPDATE item SET name = 'x' WHERE id = 2", *steps])
        assert past(conn, "item", start, columns) == expected


def test_a_newer_column_is_null(dsn):
    with connect(dsn) as conn:
        start, added, _ = play(conn, ["SELECT", *READABLE["added"]])
        assert past(conn, "item", start, "extra") == [(None,)] * 3
        assert past(conn, "item", added, "extra") == [(5,)] * 3


def test_a_column_that_was_dropped_and_brought_back(dsn):
    with connect(dsn) as conn:
        names = present(conn, "item", "name")
        _, dropped, restored = play(
            conn, ["UPDATE item SET price = 1", "ALTER TABLE item DROP name", "undo 1"]
        )
        assert past(conn, "item", dropped, "name") == [(None,)] * 3
        assert past(conn, "item", restored, "name") == names


def test_large_and_generated_values(dsn):
    is_virtual = value(dsn, "SELECT current_setting('server_version_num')::int >= 180000")
    steps = [
        f"""CREATE TABLE doc (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), body text, hits int, tags text[],
                              twice int GENERATED ALWAYS AS (hits * 2) {"" if is_virtual else "STORED"});
            INSERT INTO doc (body, hits, tags) VALUES (repeat('"a",', 50000), 1, '{{x,NULL}}')""",
        "UPDATE doc SET hits = 2",
        "DELETE FROM doc",
    ]
    with connect(dsn) as conn:
        states = {moment: present(conn, "doc") for moment in play(conn, steps)}
        assert {moment: past(conn, "doc", moment) for moment in states} == states


def test_a_table_that_was_dropped_made_again_and_merged(dsn):
    with connect(dsn) as conn:
        drop = act(dsn, "DROP TABLE visit")
        made = "CREATE TABLE visit (page text, detail json); INSERT INTO visit VALUES ('new')"
        [moment] = play(conn, [made])
        undo(dsn, drop, "merge")
        assert len(present(conn, "visit")) == 5
        assert past(conn, "visit", moment) == [("new", None)]


def test_partitions_come_and_go(dsn):
    steps = [
        "SELECT",
        "CREATE TABLE next PARTITION OF event FOR VALUES FROM (20) TO (30); INSERT INTO next VALUES (9, 29)",
        "UPDATE late SET note = 'changed'",
        "DROP TABLE late",
    ]
    with connect(dsn) as conn:
        states = {moment: present(conn, "event") for moment in play(conn, steps)}
        assert {moment: past(conn, "event", moment) for moment in states} == states


def test_a_transaction_is_shown_whole_and_by_its_last_write(dsn):
    with psycopg.connect(dsn) as slow, connect(dsn) as conn:
        slow.execute("UPDATE item SET stock = 9 WHERE id = 1")
        conn.execute("UPDATE item SET stock = 8 WHERE id = 2")
        between = now(dsn)
        slow.execute("SELECT undodb.begin_action('second'); DELETE FROM visit")
        slow.commit()
        assert past(conn, "item", between, "id, stock") == [(1, 1), (2, 8), (3, 3)]


def test_random_writers_beside_a_reader(dsn):
    """Transfers keep the total, so a transaction that is shown in part would show in the sum."""
    chance = random.Random(7)
    moments = []
    with psycopg.connect(dsn) as first, psycopg.connect(dsn) as second:
        for _ in range(15):
            for conn, key in ((first, 1), (second, 2)):
                amount = chance.randint(1, 9)
                conn.execute("UPDATE item SET price = price - %s WHERE id = %s", [amount, key])
                moments.append(now(dsn))
                conn.execute("INSERT INTO item SELECT %s, NULL, %s", [len(moments) + 10, amount])
            for conn in chance.sample([first, second], 2):
                conn.commit()
    totals = "SELECT DISTINCT (SELECT sum(price) FROM undodb.as_of(NULL::item, m)) FROM unnest(%s) m"
    assert rows(dsn, totals, [moments]) == [(60.25,)]


UNREADABLE = {
    "untracked": ("SELECT undodb.untrack('item')", "item", "is not tracked"),
    "gap": ("SELECT undodb.untrack('item'); SELECT undodb.track('item')", "item", "recorded only since"),
    "agents only": ("SELECT undodb.track('item', true)", "item", "only the writes of agents"),
    "once agents only": ("SELECT undodb.track('item', true), undodb.track('item')", "item", "only since"),
    "exempt": ("SELECT undodb.exempt('pg_monitor')", "item", "exempt role"),
    "once exempt": (
        "SELECT undodb.exempt('pg_monitor'), undodb.unexempt('pg_monitor')",
        "item",
        "only since",
    ),
    "erased": ("""DELETE FROM item; SELECT undodb.forget('item', '{"id": 1}')""", "item", "erased"),
    "unsaved truncate": (
        "BEGIN ISOLATION LEVEL REPEATABLE READ; TRUNCATE item; COMMIT",
        "item",
        "irreversible",
    ),
    "detached": ("ALTER TABLE event DETACH PARTITION late", "event", "gained or lost"),
    "attached": (
        "CREATE TABLE more (LIKE event); INSERT INTO more VALUES (7, 25); "
        "ALTER TABLE event ATTACH PARTITION more FOR VALUES FROM (20) TO (30)",
        "event",
        "gained or lost",
    ),
    "created": ("CREATE TABLE fresh (n int)", "fresh", "history starts"),
    "rounded": ("ALTER TABLE item ALTER price TYPE numeric(10, 1)", "item", "not saved|do not fit"),
    "label renamed": (
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'; DELETE FROM item",
        "item",
        "has changed",
    ),
}


@pytest.mark.parametrize(("script", "table", "reason"), UNREADABLE.values(), ids=UNREADABLE)
def test_raises_where_it_would_have_to_guess(dsn, script, table, reason):
    start = now(dsn)
    with connect(dsn) as conn:
        conn.execute(script)
        with pytest.raises(psycopg.Error, match=reason) as caught:
            past(conn, table, start)
        assert caught.value.sqlstate == "UD007"
        if "exempt" not in script:
            assert past(conn, "visit", start) == present(conn, "visit")


@pytest.mark.parametrize("case", ["gap", "once exempt", "erased", "unsaved truncate", "detached", "rounded"])
def test_reads_again_from_after_the_trouble(dsn, case):
    script, table, _ = UNREADABLE[case]
    with connect(dsn) as conn:
        conn.execute(script)
        expected = present(conn, table)
        start, _ = play(conn, ["SELECT", f"DELETE FROM {table}"])
        assert past(conn, table, start) == expected


def test_the_history_starts_at_the_install_and_after_purging(dsn):
    with connect(dsn) as conn:
        with pytest.raises(psycopg.Error, match="recorded only since"):
            past(conn, "item", "2020-01-01")
        start, later = play(conn, ["SELECT", "UPDATE item SET price = 0"])
        conn.execute("UPDATE undodb.actions SET created_at = created_at - interval '10 years'")
        assert conn.execute("SELECT undodb.purge()").fetchone() == (1,)
        with pytest.raises(psycopg.Error, match="has been purged"):
            past(conn, "item", start)
        assert past(conn, "item", later) == present(conn, "item")


def test_history_from_format_1_cannot_show_that_it_is_complete(released_roles, server, empty_dsn):  # noqa: F811
    stored = json.loads(gzip.decompress((history.FOLDER / "format_1.json.gz").read_bytes()))
    psql(server, empty_dsn, stored["dump"], "--set=ON_ERROR_STOP=1")
    run(empty_dsn, "SELECT undodb.unexempt(name) FROM undodb.roles WHERE kind = 'exempt'")
    before = now(empty_dsn)
    with connect(empty_dsn) as conn:
        install(conn)
        table = value(empty_dsn, "SELECT undodb.status() -> 'tracked' ->> 0")
        with pytest.raises(psycopg.Error, match="earlier undodb"):
            past(conn, table, before)
        assert past(conn, table, now(empty_dsn), "id") == present(conn, table, "id")


def test_installed_by_an_owner_who_is_no_superuser(new_role, new_database):
    owner = new_role()
    dsn = prepare(as_role(new_database(owner), owner), SHOP)
    with connect(dsn) as conn:
        steps = ["SELECT", "UPDATE item SET price = 0; DELETE FROM event", "TRUNCATE item", "undo 2"]
        states = {moment: present(conn, "item") + present(conn, "event") for moment in play(conn, steps)}
        assert {
            moment: past(conn, "item", moment) + past(conn, "event", moment) for moment in states
        } == states


def test_a_table_cannot_be_read_while_it_was_dropped(dsn):
    handle = act(dsn, "DROP TABLE item")
    moment = now(dsn)
    undo(dsn, handle)
    with connect(dsn) as conn, pytest.raises(psycopg.Error, match="dropped"):
        past(conn, "item", moment)


def test_a_truncate_that_the_snapshot_cannot_see_is_an_error(dsn):
    start = now(dsn)
    with connect(dsn) as conn:
        conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1")
        run(dsn, "TRUNCATE item")
        with pytest.raises(psycopg.errors.SerializationFailure):
            past(conn, "item", start)


def test_without_event_triggers_a_rewrite_is_noticed(dsn):
    with connect(dsn) as conn:
        conn.execute("SELECT undodb.set_event_triggers(false)")
        expected = present(conn, "item")
        start, _ = play(conn, ["SELECT", "UPDATE item SET price = 1"])
        assert past(conn, "item", start) == expected
        conn.execute("ALTER TABLE item ALTER price TYPE numeric(10, 2) USING price * 100")
        with pytest.raises(psycopg.Error, match="without event triggers"):
            past(conn, "item", start)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("NULL::int, now()", "not one of the application's tables"),
        ("NULL::undodb.actions, now()", "not one of the application's tables"),
        ("NULL::item, NULL", "missing"),
        ("NULL::item, now() + interval '1 hour'", "has not come yet"),
    ],
)
def test_bad_arguments(dsn, arguments, message):
    with pytest.raises(psycopg.Error, match=message):
        run(dsn, f"SELECT * FROM undodb.as_of({arguments})")


class TestRights:
    @pytest.fixture
    def reader(self, dsn, new_role):
        return new_role()

    def test_privileges_and_masks(self, dsn, reader):
        start = now(dsn)
        run(dsn, "DELETE FROM item WHERE id = 1; UPDATE item SET price = 0 WHERE id = 2")
        with connect(as_role(dsn, reader)) as conn:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                past(conn, "item", start)
            run(dsn, f"GRANT SELECT (name, price) ON item TO {reader}; SELECT undodb.mask('item', 'name')")
            conn.execute("SET default_transaction_read_only = on; SET DateStyle = German")
            assert past(conn, "item", start) == [(None, "***", p, None, None) for p in (10.25, 20, 30)]

    def test_row_security_judges_the_old_rows(self, dsn, reader):
        run(
            dsn,
            f"""REVOKE CREATE ON SCHEMA public FROM PUBLIC;  -- or a policy could not search it
                CREATE TABLE member (who name, item int);
                INSERT INTO member VALUES ('{reader}', 1), ('{reader}', 3);
                CREATE FUNCTION mine(int) RETURNS boolean LANGUAGE sql STABLE
                  AS 'SELECT EXISTS (SELECT FROM member WHERE who = current_user AND item = $1)';
                GRANT SELECT ON item, member TO {reader}; ALTER TABLE item ENABLE ROW LEVEL SECURITY;
                CREATE POLICY own ON item USING (mine(id));
                CREATE POLICY cheap ON item AS RESTRICTIVE FOR SELECT TO {reader} USING (price < 25)""",
        )
        start = now(dsn)
        run(dsn, "DELETE FROM item WHERE id = 2; UPDATE item SET price = 40 - price")
        with connect(as_role(dsn, reader)) as conn:
            assert present(conn, "item", "id") == [(3,)]
            assert past(conn, "item", start, "id, price") == [(1, 10.25)]

    def test_the_cursor_serves_only_the_role_it_was_opened_for(self, dsn, reader):
        start = now(dsn)
        run(dsn, "DELETE FROM item")
        owner = value(dsn, "SELECT current_user")
        with psycopg.connect(as_role(dsn, reader)) as conn:
            opened = conn.execute("SELECT source FROM undodb._open_past('item', %s, %s)", [start, owner])
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                conn.execute(f'FETCH ALL FROM "{opened.fetchone()[0]}"')

    def test_an_owners_check_never_runs_as_a_superuser(self, dsn, reader):
        run(dsn, f"GRANT CREATE ON SCHEMA public TO {reader}")
        owners = as_role(dsn, reader)
        run(
            owners,
            """CREATE FUNCTION checked(int) RETURNS boolean LANGUAGE plpgsql IMMUTABLE
                 AS 'BEGIN ASSERT NOT current_setting(''is_superuser'')::boolean; RETURN true; END';
               CREATE DOMAIN risky AS int CHECK (checked(VALUE));
               CREATE DOMAIN tame AS int CHECK (VALUE > 0);
               CREATE TABLE a (n risky); CREATE TABLE b (n tame);
               INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)""",
        )
        start = now(dsn)
        run(owners, "DELETE FROM a; DELETE FROM b")
        with connect(dsn) as admin, connect(owners) as owner:
            assert past(owner, "a", start) == past(admin, "b", start) == [(1,)]
            with pytest.raises(psycopg.Error, match="must not run with the rights"):
                past(admin, "a", start)
