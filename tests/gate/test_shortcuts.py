"""What spares a statement its parsing, or a read its look at the catalog, never changes the verdict."""

from types import SimpleNamespace

import pytest

from tests.support.harness import run
from tests.support.wrapper import held
from undodb.classify import read_script
from undodb.gate.calls import Call
from undodb.gate.shapes import Shape
from undodb.gate.wire import Command

SESSION = SimpleNamespace(_encoding="utf-8", _server_version=180000)


@pytest.mark.any_postgres
@pytest.mark.parametrize(
    ("text", "is_shared"),
    [
        ("SELECT a1 FROM t2 WHERE id = {} AND x > -2.5", True),
        ("UPDATE t SET n = n + {0} WHERE id = {0}", True),
        ("INSERT INTO t VALUES ({}, 1e5, CURRENT_TIMESTAMP)", True),
        ("UPDATE t SET n = 0 WHERE {} = 7", False),
        ("SELECT * FROM t{}", False),
        ('SELECT * FROM "t {}"', False),
        ("SELECT nextval('s {}')", False),
        ("SET work_mem = {}", False),
        ("CREATE TABLE t (v varchar({}))", False),
        ("SELECT {} INTO made", False),
        ("SELECT {}; SELECT 2", False),
    ],
)
def test_a_shared_reading_is_that_of_each_statement(text, is_shared):
    texts = [text.format(number) for number in (7, 8)]
    shapes = [Call.of(SESSION, [Command(each.encode())]).shape for each in texts]
    assert (shapes[0] is shapes[1]) == is_shared
    for each, shape in zip(texts, shapes, strict=True):
        alone = Shape.of(read_script(each, 180000), "utf-8")
        assert (shape.key, shape.script.redacted) == (alone.key, alone.script.redacted)
        assert [one.notes for one in shape.body] == [one.notes for one in alone.body]


def test_a_read_that_has_been_repeated_is_judged_again_after_any_change(agent, installed):
    dsn = installed(
        """CREATE TABLE shown (n int); CREATE SCHEMA other;
           CREATE VIEW other.shown AS SELECT pg_stat_reset()::text"""
    )
    conn = agent(dsn)

    def repeat():
        for _ in range(4):
            assert conn.execute("TABLE shown").fetchall() == []

    repeat()
    conn.execute("SET search_path = other")
    held(conn.execute, "TABLE shown")
    conn.execute("RESET search_path")
    repeat()
    run(dsn, "DROP TABLE shown; ALTER VIEW other.shown SET SCHEMA public")
    held(conn.execute, "TABLE shown")
