"""A hot table that records only agents."""

import psycopg
import pytest

import undodb
from tests.support.harness import act, as_role, prepare, run, snapshot, undo, value
from undodb import errors

QUEUE = """
    CREATE TABLE orders (id int PRIMARY KEY);
    CREATE TABLE jobs (id int, order_id int REFERENCES orders ON DELETE CASCADE) PARTITION BY RANGE (id);
    CREATE TABLE jobs_1 PARTITION OF jobs FOR VALUES FROM (0) TO (100);
    INSERT INTO orders VALUES (1), (2);
    INSERT INTO jobs VALUES (1, 1), (2, 1);
"""


@pytest.fixture
def dsn(installed):
    dsn = installed(QUEUE)
    run(dsn, "SELECT undodb.track('jobs', agents_only => true)")
    return dsn


def recorded_rows(dsn):
    return value(dsn, "SELECT coalesce(sum(rows), 0) FROM undodb.row_changes")


def test_the_application_is_not_recorded_even_in_new_partitions_or_after_an_install(dsn, new_role):
    run(dsn, "CREATE TABLE jobs_2 PARTITION OF jobs DEFAULT")
    run(prepare(dsn, ""), "SELECT undodb.exempt(%s)", [new_role()])
    run(dsn, "INSERT INTO orders VALUES (3); INSERT INTO jobs VALUES (3); INSERT INTO jobs_2 VALUES (200)")
    run(dsn, "UPDATE jobs SET id = id + 1; TRUNCATE jobs")
    assert recorded_rows(dsn) == 1
    status = value(dsn, "SELECT undodb.status()")
    assert (status["agents_only"], status["unprotected"]) == (
        ["public.jobs", "public.jobs_1", "public.jobs_2"],
        [],
    )


def test_an_agent_role_the_gate_and_begin_action_are_recorded(dsn, new_role):
    role = new_role()
    run(dsn, "SELECT undodb.add_agent(%s)", [role])
    before = snapshot(dsn)
    with undodb.connect(dsn, actor="bot", autocommit=True) as conn:
        for write in (
            lambda: act(as_role(dsn, role), "DELETE FROM jobs"),
            lambda: act(dsn, "DELETE FROM orders", actor="named"),
            lambda: conn.execute("DELETE FROM jobs_1 WHERE id = 1").action.handle,
            lambda: conn.execute("INSERT INTO jobs VALUES (5)").action.handle,
        ):
            handle = write()
            assert snapshot(dsn) != before
            assert undo(dsn, handle)["status"] == "undone"
            assert snapshot(dsn) == before


def test_the_applications_unrecorded_write_is_still_a_conflict(dsn):
    handle = act(dsn, "UPDATE jobs SET order_id = 2 WHERE id = 1", actor="bot")
    run(dsn, "DELETE FROM jobs WHERE id = 1")
    with pytest.raises(errors.Conflict):
        undo(dsn, handle)


def test_a_cascade_into_it_gets_no_false_handle(dsn):
    with pytest.raises(errors.NotUndoable, match="jobs"):
        undo(dsn, act(dsn, "DELETE FROM orders WHERE id = 1"))


def test_track_records_everyone_again_and_dates_the_gap(dsn):
    with pytest.raises(psycopg.errors.WrongObjectType, match=r"Name public\.jobs instead"):
        run(dsn, "SELECT undodb.track('jobs_1')")
    last_gap = "SELECT undodb._last_table_event('jobs_1'::regclass, 'gap')"
    earlier = value(dsn, last_gap)
    run(dsn, "SELECT undodb.track('jobs')")
    assert undo(dsn, act(dsn, "DELETE FROM jobs_1"))["rows"] == 2
    assert value(dsn, last_gap) > earlier
