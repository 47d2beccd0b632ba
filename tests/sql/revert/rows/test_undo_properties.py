"""Random actions on random schemas. UNDODB_TEST_SEEDS=100-600 runs other seeds than the usual few."""

import os
from collections import Counter
from random import Random

import psycopg
import pytest

from tests.support.sessions import sessions
from tests.support.undo_random import Schema
from tests.support.undo_support import contents, switches, undo_on

SEEDS = range(*map(int, os.environ.get("UNDODB_TEST_SEEDS", "0-9").split("-")))
ROUNDS = 5


def bag(conn):
    return Counter((table, image) for table, images in contents(conn).items() for image in images)


@pytest.fixture(params=SEEDS)
def world(lab, request):
    schema = Schema(Random(request.param), [lab.ann, lab.bob] if request.param % 3 == 0 else ())
    print(schema.script)
    with sessions.borrow(lab.build(schema.script)) as conn:
        schema.fill(conn)
        yield schema, conn


def changing_write(schema, conn, most):
    """Write until something changes. Returns the handle, and the rows before and after."""
    before = bag(conn)
    while True:
        handle = schema.write(conn, most)
        if (after := bag(conn)) != before:
            return handle, before, after


def test_every_undo_and_redo_is_exact(world):
    schema, conn = world
    state = switches(conn)
    for _ in range(ROUNDS):
        handle, before, after = changing_write(schema, conn, 8)
        redo = undo_on(conn, handle, schema.random.choice(["fail", "skip", "merge"]))["handle"]
        assert bag(conn) == before
        if schema.random.random() < 0.5:
            undo_on(conn, redo)
            assert bag(conn) == after
    assert switches(conn) == state


def test_another_writers_work_is_never_lost(world):
    schema, conn = world
    for _ in range(ROUNDS):
        handle, before, after = changing_write(schema, conn, 4)
        _, _, found = changing_write(schema, conn, 2)
        theirs = found - after
        meant = {link: tag for link, tag in schema.parents(conn).items() if link[:2] in theirs}

        for on_conflict in ("fail", "skip"):
            try:
                status = undo_on(conn, handle, on_conflict)["status"]
                break
            except psycopg.Error as error:
                if error.sqlstate != "UD001":
                    raise
                status = "conflict"
                assert bag(conn) == found

        now = bag(conn)
        if status == "undone":
            assert now + after == found + before
        assert found - now <= after - before, "only the action's own rows may go"
        assert now - found <= before - after, "only what it removed may come back"
        parents = schema.parents(conn)
        assert {link: parents.get(link, tag) for link, tag in meant.items()} == meant
