"""An unchanged large value is stored once, and is still read whole."""

import json
import random

import psycopg
import pytest

from tests.support.harness import act, connect, rows, run, snapshot, undo, value
from undodb import errors

DOCUMENTS = """
    CREATE TABLE documents (id int PRIMARY KEY, hits int NOT NULL DEFAULT 0,
                            body jsonb, title text, digits text);
    INSERT INTO documents (id, body, digits)
    SELECT id, jsonb_object_agg(n, md5(id || '/' || n)), string_agg(md5(n || '/' || id), '')
    FROM generate_series(1, 2) id, generate_series(1, 300) n GROUP BY id;
"""
HIT = "UPDATE documents SET hits = hits + 1 WHERE id = 1"


@pytest.fixture
def dsn(installed):
    return installed(DOCUMENTS)


def stored(dsn):
    return value(dsn, "SELECT count(*) FROM undodb.large_values")


def purge_up_to(dsn, handle):
    age = """UPDATE undodb.actions SET created_at = created_at - interval '30 days'
             WHERE created_at <= (SELECT max(created_at) FROM undodb.actions
                                  WHERE %s IN (handle, transaction))"""
    run(dsn, age, [handle])
    while value(dsn, "SELECT undodb.purge()"):
        pass


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_updates_beside_large_values_store_each_once(dsn, isolation):
    before = snapshot(dsn)
    titles = ["NULL", "''", "'a \"b\", c'", "'plain'"]
    begin = f"SET TRANSACTION ISOLATION LEVEL {isolation};"
    handles = [act(dsn, f"{begin} UPDATE documents SET hits = hits + 1, title = {title}") for title in titles]
    assert stored(dsn) == 4
    assert value(dsn, "SELECT max(octet_length(before::text || after::text)) FROM undodb.changes") < 500
    diff = value(dsn, "SELECT to_jsonb(d) FROM undodb.diff(%s) d WHERE key ->> 'id' = '1'", [handles[0]])
    assert (
        diff["before"]["digits"]
        == diff["after"]["digits"]
        == value(dsn, "SELECT digits FROM documents WHERE id = 1")
    )
    for handle in reversed(handles):
        undo(dsn, handle)
    assert (snapshot(dsn), stored(dsn)) == (before, 4)


def test_the_pieces_of_any_image_add_up_to_it(dsn):
    chance = random.Random(0)
    atoms = ['"', '""', ",", "\\", "(", ")", " ", "é", "x" * 4100, '"' * 4101, "," * 4100]
    images = "SELECT r::text, undodb._pieces(r::text) FROM jsonb_to_recordset(%s) r (a text, b text, c text)"
    records = [
        {name: "".join(chance.choices(atoms, k=chance.randrange(4))) for name in chance.sample("abc", 2)}
        for _ in range(150)
    ]
    assert [
        image for image, pieces in rows(dsn, images, [json.dumps(records)]) if "".join(pieces) != image
    ] == []


@pytest.mark.parametrize(
    "change",
    [
        "title = chr(1)",
        "title = digits",
        "title = digits, digits = NULL",
        "digits = digits || '.'",
        "body = NULL",
    ],
)
def test_any_change_beside_them_is_undone_exactly(dsn, change):
    before = snapshot(dsn)
    undo(dsn, act(dsn, f"UPDATE documents SET {change}; {HIT}"))
    assert snapshot(dsn) == before


def test_a_later_change_of_the_large_value_is_merged_or_a_conflict(dsn):
    handle = act(dsn, HIT)
    run(dsn, "UPDATE documents SET digits = reverse(digits)")
    assert value(dsn, "SELECT count(*) FROM undodb.conflicts(%s)", [handle]) == 1
    undo(dsn, handle, "merge")
    assert value(dsn, "SELECT sum(hits) FROM documents") == 0


def test_a_value_goes_with_the_last_action_that_uses_it(dsn):
    first, second = act(dsn, HIT), act(dsn, HIT)
    purge_up_to(dsn, first)
    assert stored(dsn) == 2
    purge_up_to(dsn, undo(dsn, second)["handle"])
    assert stored(dsn) == 0


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_purge_leaves_a_value_that_a_writer_has_taken_up(dsn, ending):
    first = act(dsn, HIT)
    with psycopg.connect(dsn) as writer:
        writer.execute(HIT)
        [handle] = writer.execute("SELECT undodb.current_handle()").fetchone()
        purge_up_to(dsn, first)
        getattr(writer, ending)()
    run(dsn, "SELECT undodb.purge()")
    assert stored(dsn) == (2 if ending == "commit" else 0)
    if ending == "commit":
        assert undo(dsn, handle)["rows"] == 1


def test_a_writer_with_an_old_snapshot_stores_a_purged_value_again(dsn):
    first = act(dsn, HIT)
    with connect(dsn) as writer:
        writer.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        purge_up_to(dsn, first)
        writer.execute(HIT)
        [handle] = writer.execute("SELECT undodb.current_handle()").fetchone()
        writer.execute("COMMIT")
    assert undo(dsn, handle)["rows"] == 1


def test_writers_of_one_value_neither_wait_nor_fail_each_other(dsn):
    run(
        dsn,
        "UPDATE documents SET (body, digits) = (SELECT body, digits FROM documents WHERE id = 1)",
    )
    with connect(dsn) as one, connect(dsn, options="-c lock_timeout=1s") as other:
        for isolation in ("READ COMMITTED", "SERIALIZABLE"):
            for conn, row in ((one, 1), (other, 2)):
                conn.execute(f"BEGIN ISOLATION LEVEL {isolation}; {HIT.replace('id = 1', f'id = {row}')}")
            predicate_locks = "SELECT relation::regclass::text FROM pg_locks WHERE mode = 'SIReadLock'"
            assert not [name for (name,) in rows(dsn, predicate_locks) if "large_value" in str(name)]
            one.execute("COMMIT")
            other.execute("COMMIT")
    assert value(dsn, "SELECT sum(hits) FROM documents") == 4


def test_forget_takes_the_rows_values_and_leaves_the_others(dsn):
    act(dsn, "UPDATE documents SET hits = 1")
    act(dsn, HIT)
    kept = act(dsn, "UPDATE documents SET hits = 2 WHERE id = 2")
    assert value(dsn, """SELECT undodb.forget('documents', '{"id": 1}')""") == 2
    holders = (
        "SELECT DISTINCT d.id FROM documents d JOIN undodb.large_values v ON strpos(v.value, d.digits) > 0"
    )
    assert (stored(dsn), rows(dsn, holders)) == (2, [(2,)])
    assert undo(dsn, kept)["rows"] == 1


@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM documents WHERE id = 1",
        "INSERT INTO documents (id, title) SELECT 3, title FROM documents WHERE id = 1",
        "UPDATE documents SET title = upper(title) WHERE id = 1",
        "UPDATE documents SET id = 3 WHERE id = 1",
    ],
)
def test_a_huge_row_is_undone_and_redone_exactly(dsn, new_role, change):
    run(dsn, f"ALTER TABLE documents OWNER TO {new_role()}")
    run(dsn, "UPDATE documents SET title = repeat('a \"b\"', 200000) WHERE id = 1")
    before = snapshot(dsn)
    handle = act(dsn, change)
    after = snapshot(dsn)
    undone = undo(dsn, handle)
    assert snapshot(dsn) == before
    undo(dsn, undone["handle"])
    assert snapshot(dsn) == after


def test_a_later_change_to_a_huge_row_is_a_conflict(dsn):
    handle = act(dsn, "UPDATE documents SET title = repeat('ab', 600000) WHERE id = 1")
    run(dsn, HIT)
    before = snapshot(dsn)
    with pytest.raises(errors.Conflict):
        undo(dsn, handle)
    assert snapshot(dsn) == before
