"""The limits on what the history takes, and the warnings about the application's own limits."""

import psycopg
import pytest

from tests.support.harness import act, rows, run, snapshot, undo, value
from undodb import errors

NOTES = """
    CREATE TABLE notes (id int PRIMARY KEY, body text);
    CREATE TABLE small AS SELECT 1 AS n;
    CREATE TABLE events (n int) PARTITION BY HASH (n);
    CREATE TABLE events_0 PARTITION OF events FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE events_1 PARTITION OF events FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    INSERT INTO events SELECT generate_series(1, 10000);
"""
NOTE = "INSERT INTO notes SELECT {0}, string_agg(md5('{0}/' || n), '') FROM generate_series(1, 1500) n"


@pytest.fixture
def dsn(installed):
    return installed(NOTES)


def set_policy(dsn, name, setting):
    run(dsn, "SELECT undodb.set_policy(%s, %s)", [name, setting])


def warnings(dsn):
    return "\n".join(value(dsn, "SELECT undodb.status()")["warnings"])


def purge(dsn):
    while value(dsn, "SELECT undodb.purge(3)"):
        pass


def kept(dsn, handles):
    present = {
        handle for row in rows(dsn, "SELECT handle, transaction FROM undodb.history") for handle in row
    }
    return [handle in present for handle in handles]


def test_status_warns_before_the_limit_and_purge_drops_only_past_it(dsn):
    set_policy(dsn, "undo_window", "0")
    start = value(dsn, "SELECT now()")
    handles = [act(dsn, NOTE.format(n)) for n in range(10)]
    assert "max_history_size" not in warnings(dsn)
    set_policy(dsn, "max_history_size", "550 kB")
    assert "max_history_size is 550 kB" in warnings(dsn)
    assert value(dsn, "SELECT undodb.status()")["history"]["is_near_limit"]
    purge(dsn)
    assert all(kept(dsn, handles))

    set_policy(dsn, "max_history_size", "250 kB")
    purge(dsn)
    left = kept(dsn, handles)
    assert left == sorted(left)
    assert 3 <= sum(left) <= 5
    with pytest.raises(psycopg.Error, match="purged"):
        run(dsn, "SELECT undodb.as_of(NULL::notes, %s)", [start])


def test_a_purge_for_size_spares_what_can_still_be_undone(dsn):
    live = [act(dsn, NOTE.format(n)) for n in range(3)]
    set_policy(dsn, "undo_window", "0")
    expired = [act(dsn, NOTE.format(n)) for n in range(3, 6)]
    set_policy(dsn, "max_history_size", "10 kB")
    purge(dsn)
    assert (kept(dsn, live), kept(dsn, expired)) == ([True] * 3, [False] * 3)
    assert "max_history_size" in warnings(dsn)
    set_policy(dsn, "max_history_size", "off")
    assert "max_history_size" not in warnings(dsn)


@pytest.mark.parametrize("tables", ["events", "events_0, events_1", "small, events"])
def test_truncate_saves_no_more_than_max_saved_size(dsn, tables):
    set_policy(dsn, "max_saved_size", "300 kB")
    handle = act(dsn, f"TRUNCATE {tables}")
    with pytest.raises(errors.NotUndoable, match="max_saved_size"):
        undo(dsn, handle)
    saved = value(dsn, "SELECT coalesce(sum(rows), 0) FROM undodb.row_changes")
    assert saved < (6000 if tables.startswith("events_0") else 2)


def test_truncate_within_the_limit_is_undone_and_guard_drops_refuses_the_rest(dsn):
    set_policy(dsn, "max_saved_size", "300 kB")
    set_policy(dsn, "guard_drops", "on")
    before = snapshot(dsn)
    with pytest.raises(errors.Refused, match="max_saved_size"):
        run(dsn, "TRUNCATE events")
    undo(dsn, act(dsn, "TRUNCATE small, events_0"))
    assert snapshot(dsn) == before


@pytest.mark.parametrize(
    ("name", "limit", "none"), [("statement_timeout", "8s", "0"), ("temp_file_limit", "1GB", "-1")]
)
def test_status_says_what_counts_against_the_applications_limits(dsn, new_role, name, limit, none):
    role, database = new_role(), value(dsn, "SELECT current_database()")
    run(dsn, f"ALTER ROLE {role} IN DATABASE {database} SET {name} = '{none}'")
    assert name not in warnings(dsn)
    run(dsn, f"ALTER ROLE {role} IN DATABASE {database} SET {name} = '{limit}'")
    assert f"{name} is set for {role}" in warnings(dsn)
    assert "undodb exempt" in warnings(dsn)
