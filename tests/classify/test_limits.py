"""Large text works, and text past the limits is refused without a crash."""

import subprocess
import sys
import time

import pytest

from undodb.classify import MAX_BYTES, MAX_DEPTH, MAX_NESTING, MAX_TOKENS, Name, bulk, classify, read_script
from undodb.errors import Refused, Unreadable
from undodb.models import Tier

pytestmark = pytest.mark.any_postgres

LARGE = {
    "or": "SELECT " + " OR ".join(f"a = {n}" for n in range(5000)),
    "in": f"SELECT a IN ({', '.join(map(str, range(200_000)))})",
    "plus": "SELECT a" + " || '{[\"'" * 900,
    "union": "SELECT 1" + " UNION ALL SELECT 1" * 900,
    "subqueries": "SELECT " + "(SELECT " * 100 + "1" + ")" * 100,
    "ctes": "WITH " + ", ".join(f"a{n + 1} AS (TABLE a{n})" for n in range(3000)) + " SELECT 1",
}


@pytest.mark.parametrize("name", LARGE)
def test_large_reads_work(name: str) -> None:
    assert classify(LARGE[name]).tier is Tier.SAFE


@pytest.mark.parametrize(
    "row", ["({0}, 'é''{0}', NULL, -1.5)", "({0}, E'\\'{0}'::\"Kind\", now(), ${0}::int[])"]
)
def test_a_ten_megabyte_insert(row: str) -> None:
    rows = [row.format(n) for n in range(1, 10_000_000 // len(row))]
    rows[len(rows) // 2] = "(setval('s', 1))"
    insert = "INSERT INTO t VALUES " + ",".join(rows)
    started = time.process_time()
    script = read_script(insert + "; SELECT 'é'")
    assert time.process_time() - started < 10
    assert [each.text for each in script.statements] == [insert, "SELECT 'é'"]
    assert script.facts.escaping_calls == {Name(None, "setval")}


@pytest.mark.parametrize(
    "sql",
    [
        "VALUES (1), (set_config('a.b', '', true)), (set_config('undodb.b', '', true)), (1)",
        "VALUES (1), (ts_stat('SELECT 1')), (ts_stat('SELECT lo_unlink(1)')), (1)",
        'VALUES (1), (f1(1)), (f2(1)), ("g1"(1)), ("g2"(1)), (f1(2)), (1)',
        r"VALUES (1), (date'\', f(), '\'), (date'\', g(), '\'), (1)",
        "VALUES (1), (E'a'\n'\\'), (', f()), (2 /* ' */), (g()), ($$'$$), (h()), (1)",
        "VALUES (1), (1 --),\n+ f()), (2), (2); SELECT 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, g(), 13",
        "CREATE PROCEDURE p() BEGIN ATOMIC SELECT CASE WHEN a THEN 1 END; SELECT f(); END; SELECT 'é;'",
        "CREATE RULE r AS ON INSERT TO t DO (SELECT 1; SELECT f()); SELECT a$$; SELECT g() AS b$$",
    ],
)
def test_shortcuts_for_long_text_change_nothing(sql: str, monkeypatch: pytest.MonkeyPatch) -> None:
    whole = read_script(sql)
    monkeypatch.setattr(bulk, "PIECE_LENGTH", 0)
    # The space keeps the cache out of it.
    assert read_script(" " + sql).statements == whole.statements


def test_an_error_in_long_text_names_its_place() -> None:
    with pytest.raises(Unreadable, match="line 101, column 1:"):
        classify(f"SELECT '{'é' * 1000}';\n" * 100 + "SELEC 1")


def test_text_that_cannot_be_sent() -> None:
    for sql, message in (("SELECT 1\0", "NUL"), ("SELECT '\ud800'", "surrogate")):
        with pytest.raises(Refused, match=message):
            classify(sql)
    with pytest.raises(Refused, match=str(MAX_BYTES)):
        classify(" " * (MAX_BYTES + 1))
    with pytest.raises(Refused, match=str(MAX_TOKENS)):
        classify("SELECT 1" + "+1" * MAX_TOKENS)


def test_blocks_nest_only_so_deep() -> None:
    sql = "PERFORM 1"
    for level in range(MAX_NESTING + 1):
        sql = f"DO $a{level}$ BEGIN {sql}; END $a{level}$"
    with pytest.raises(Refused, match=str(MAX_NESTING)):
        classify(sql)


UNDER_LIMITS = """
import resource, sys, threading
from undodb.classify import classify
from undodb.errors import Refused

resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))

def attempt():
    long = "1" + " + 1" * 30_000
    for sql in (
        f"SELECT {long}",
        f"DO $$ BEGIN PERFORM {long}; END $$",
        "SELECT " + "(" * 30_000 + "1" + ")" * 30_000,
        "SELECT 1" + " UNION SELECT 1" * 30_000,
    ):
        try:
            classify(sql)
        except Refused as refusal:
            print(refusal)
    print(classify("DO $$ " + "BEGIN " * 5000 + "END; " * 5000 + "$$").tier)
    print(classify("DELETE FROM t WHERE " + "NOT " * 200 + "(" * 30 + "a" + ")" * 30).tier)

attempt()
threading.stack_size(256 * 1024)
threading.Thread(target=attempt).start()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_deep_text_is_refused_within_bounded_memory_and_time() -> None:
    done = subprocess.run([sys.executable, "-c", UNDER_LIMITS], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count(f"limit of {MAX_DEPTH} levels") == 8
    assert done.stdout.split().count("reversible") == 4
