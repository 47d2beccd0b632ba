"""exec and preview, the files that they read, and the approvals that they ask for."""

import codecs
import gzip
import json
import re
from decimal import Decimal

import pytest

import undodb
from tests.support.cli_harness import NAME, RENAME, SHOP, cli, finish, on_terminal, plain, spawn
from tests.support.harness import run, snapshot, value
from undodb.classify.limits import MAX_BYTES
from undodb.models import Action, Preview, Request

pytestmark = pytest.mark.any_postgres

CASCADE = "DELETE FROM customers WHERE email LIKE 'grace%'"
IRREVERSIBLE = "DELETE FROM events"
EVENTS = "SELECT count(*) FROM events"


@pytest.fixture
def dsn(installed, monkeypatch):
    dsn = installed(SHOP, exclude=("events",))
    monkeypatch.setenv("UNDODB_DSN", dsn)
    return dsn


def held(statement):
    outcome = cli("exec", statement, "--actor", "bot", "--json")
    request = Request.model_validate_json(outcome.out)
    assert f"undodb approve {request.id}" in outcome.failure(4)
    return request


def test_a_script_is_one_action(dsn):
    before = snapshot(dsn)
    script = f"-- tidy up\n{RENAME} RETURNING name; {CASCADE}; SELECT count(*) FROM orders"
    printed = cli("exec", script, "--json").json
    action = Action(**printed)
    assert (action.tier, action.rows) == ("reversible", 5)
    assert printed["results"] == [
        {"columns": ["name"], "rows": [["Mug"]]},
        {"columns": ["count"], "rows": [[1]]},
    ]
    assert cli("undo", action.handle).text
    assert snapshot(dsn) == before


def test_exec_prints_rows_and_the_handle(dsn):
    text = cli("exec", f"{RENAME} RETURNING id, name, NULL AS nothing").text
    assert text.startswith("id  name  nothing\n 7  Mug   NULL\n(1 row)\nReversible: changed 1 row.\n")
    assert f"Handle {value(dsn, 'SELECT handle FROM undodb.history')}" in text


def test_a_read_keeps_every_value_exact(dsn):
    query = """SELECT 0.10000000000000000001 a, 'NaN'::float8 a, 'infinity'::date, '{"n": 1.50}'::jsonb,
               true t, NULL z, '\\x00ff'::bytea"""
    printed = cli("exec", query, "--json").json
    assert (printed["handle"], printed["tier"]) == (None, "safe")
    [result] = printed["results"]
    assert result["columns"][:2] == ["a", "a"]
    assert result["rows"] == [
        [Decimal("0.10000000000000000001"), "NaN", "infinity", {"n": Decimal("1.50")}, True, None, "\\x00ff"]
    ]
    assert cli("exec", f"{NAME} AND false", "--json").json["results"] == [{"columns": ["name"], "rows": []}]


def test_a_write_that_changes_nothing(dsn):
    assert cli("exec", f"{RENAME} AND false").text == "Nothing changed.\n"
    assert cli("exec", f"{RENAME} AND false RETURNING id", "--json").json is None


def test_preview_changes_nothing(dsn):
    before = snapshot(dsn)
    found = Preview(**cli("preview", CASCADE, "--json").json)
    assert {effect.table: effect.deleted for effect in found.tables} == {
        "public.customers": 1,
        "public.orders": 3,
    }
    text = cli("preview", CASCADE).text
    assert "would change 4 rows" in text
    assert re.search(r"public.orders +3 deleted +75% +cascade", text)
    assert 'email="grace@example.com"' in text
    assert "A person must approve it" in cli("preview", IRREVERSIBLE).text
    assert "rows are unknown" in cli("preview", "SELECT pg_stat_reset()").text
    assert "changes no data" in cli("preview", NAME).text
    assert (snapshot(dsn), cli("history", "--json").json, cli("pending", "--json").json) == (before, [], [])


def test_bad_sql_gets_one_line_and_changes_nothing(dsn):
    before = snapshot(dsn)
    for script, expected in [
        (f"{RENAME}; SELEC 1", '"SELEC"'),
        (f"{RENAME}; DELETE FROM prodcts", '"prodcts" does not exist. Check the name'),
        (f"{RENAME}; INSERT INTO products VALUES (8, 'x')", "(id)=(8) already exists. Correct the data"),
        ("TABLE products\xa0", r'"products\xa0" does not exist'),
        ("SELECT nme FROM products", "products.name"),
        ("COPY products FROM STDIN", "or psql"),
        ("COPY products TO STDOUT", "or psql"),
        (f"{RENAME};\n\\c shop", "line 2"),
        ("\\d products", "Backslash commands are psql's"),
        ("DROP SCHEMA undodb CASCADE", "undodb"),
        ("BEGIN", "COMMIT"),
        (f"BEGIN; {RENAME}", "COMMIT"),
    ]:
        outcome = cli("exec", script, "--json")
        assert expected in outcome.failure()
        assert outcome.out == ""
    assert snapshot(dsn) == before


def test_sql_is_given_exactly_once(server):
    for args in [[], [NAME, "--file", "x.sql"], ["--actr"], [NAME, "--actr", "bot"]]:
        assert cli("exec", *args, "--dsn", server.dsn()).failure(2)


def test_files_as_people_save_them(dsn, tmp_path):
    script = "-- caf\u00e9\r\nUPDATE products\r\nSET name = '{}\r\n100% \u676f\U0001f375' WHERE id = 7"
    path = tmp_path / "change.sql"
    for encoding in ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]:
        for mark, ending in [("", ""), ("\ufeff", ";\r\n\x1a")]:
            label = f"{encoding}{len(mark)}"
            path.write_bytes((mark + script.format(label) + ending).encode(encoding))
            assert cli("exec", "--file", path).text
            assert value(dsn, NAME) == f"{label}\r\n100% \u676f\U0001f375"
    assert finish(spawn("exec", "-"), script.format("piped").encode("utf-16")).text
    assert value(dsn, NAME).startswith("piped\r\n")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "holds no SQL"),
        (codecs.BOM_UTF8 + b"\r\n-- only this\r\n/* and this */ ;", "holds no SQL"),
        (gzip.compress(b"SELECT 1", mtime=0), "is not text"),
        (b"PGDMP\x01\x0e\x00\x04", "is not text"),
        ("SELECT 1;\nSELECT 'café'".encode("cp1252"), "line 2. Save it as UTF-8"),
        ("SELECT 1".encode("utf-16")[:-1], "not valid UTF-16"),
    ],
    ids=["empty", "comments", "gzip", "dump", "legacy encoding", "cut short"],
)
def test_files_that_are_refused(server, tmp_path, content, expected):
    path = tmp_path / "change.sql"
    path.write_bytes(content)
    line = cli("exec", "--file", path, "--dsn", server.dsn()).failure()
    assert str(path) in line
    assert expected in line


def test_paths_that_are_refused(server, tmp_path):
    with (tmp_path / "huge.sql").open("wb") as huge:
        huge.truncate(MAX_BYTES + 1)
    for name, expected in [("missing.sql", "No such file"), (".", "Is a directory"), ("huge.sql", "64 MiB")]:
        assert expected in cli("exec", "--file", tmp_path / name, "--dsn", server.dsn()).failure()


def test_an_approved_call_runs_once(dsn):
    request = held(IRREVERSIBLE)
    assert [entry["id"] for entry in cli("pending", "--json").json] == [request.id]
    assert value(dsn, EVENTS) == 2
    assert "bot may send the call again" in cli("approve", request.id[:6]).text
    assert cli("pending").text == "Nothing is pending.\n"

    assert "cannot be undone" in cli("exec", IRREVERSIBLE, "--actor", "bot").text
    assert value(dsn, EVENTS) == 0
    [entry] = cli("history", "--json").json
    assert re.search(r"approved by +postgres", cli("show", entry["handle"]).text)
    assert "irreversible" in cli("undo", entry["handle"]).failure()
    run(dsn, "INSERT INTO events VALUES (3, 'again')")
    assert held(IRREVERSIBLE).id != request.id


def test_a_denied_call_is_told_why(dsn):
    request = held(IRREVERSIBLE)
    assert cli("deny", request.id[:6], "--reason", "Keep them", "--json").json["status"] == "denied"
    assert "Keep them" in cli("exec", IRREVERSIBLE, "--actor", "bot").failure()
    assert "denied already" in cli("approve", request.id).failure()
    assert "undodb pending" in cli("approve", "xyz").failure()
    assert value(dsn, EVENTS) == 2


def test_pending_shows_all_that_an_approval_covers(dsn):
    assert cli("policy", "max_rows", "2").text
    padding = " AND true" * 300
    statement = f"DELETE FROM customers -- harmless\rWHERE email LIKE %s{padding}\nAND 'end' <> ''"
    with (
        undodb.connect(dsn, actor="bot", autocommit=True) as conn,
        pytest.raises(undodb.ApprovalRequired) as raised,
    ):
        conn.execute(statement, ["grace%"])
    assert json.loads(cli("pending", "--json").text)[0]["parameters"] == [["grace%"]]

    text = cli("pending").text
    for expected in [
        raised.value.request.id,
        "from bot (role postgres)",
        f"-- harmless\\r\n  | WHERE email LIKE $1{padding}\n  | AND 'end'",
        '$1 = "grace%"',
        "max_rows is 2",
        "- public.orders id=11",
    ]:
        assert expected in text
    assert re.search(r"public.orders +3 deleted +75% +cascade", text)

    quoted = [line for line in plain(on_terminal("pending").text).splitlines() if line.startswith("  | ")]
    assert max(map(len, quoted)) == 80
    assert padding in "".join(line[4:] for line in quoted)
