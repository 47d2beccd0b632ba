"""The MCP tools that read: query, schema and history."""

# ruff: noqa: F811  # The fixtures are imported.

import json
import tracemalloc

import pytest

from tests.support.cli_harness import RENAME
from tests.support.harness import act, as_role, connect, rows, run, snapshot, value
from tests.support.mcp_harness import dsn, serve  # noqa: F401
from undodb.mcp import writing
from undodb.mcp.pages import CUT, MAX_CELL_LENGTH, MAX_PAGE_LENGTH, MAX_ROWS, text_rows

pytestmark = pytest.mark.any_postgres

WRITES = [
    "DELETE FROM orders",
    "DELETE FROM events",
    "WITH gone AS (DELETE FROM orders RETURNING *) SELECT * FROM gone",
    "SELECT 1; DELETE FROM orders",
    "COMMIT; DELETE FROM orders",
    "SET TRANSACTION READ WRITE",
    "SET default_transaction_read_only = off",
    "SELECT set_config('transaction_read_only', 'off', true), wipe()",
    "SELECT * INTO copied FROM orders",
    "EXPLAIN ANALYZE DELETE FROM orders",
    "EXPLAIN ANALYZE CREATE TABLE copied AS TABLE orders",
    "EXPLAIN ANALYZE SELECT wipe()",
    "SELECT wipe()",
    "SELECT run('DELETE FROM orders')",
    "SELECT run('SELECT pg_stat_reset()')",
    "SELECT query_to_xml('SELECT wipe()', true, true, '')",
    "SELECT nextval('tickets')",
    "SELECT setval('tickets', 99)",
    "SELECT * FROM innocent",
    "SELECT lo_create(0)",
    "SELECT dblink_exec('dbname=none', 'SELECT 1')",
    "SELECT * FROM orders FOR UPDATE",
    "SELECT undo(handle) FROM undodb.history",
    "SELECT undodb.set_policy('max_rows', '1')",
    "COPY orders FROM STDIN",
    "COPY (DELETE FROM orders RETURNING *) TO STDOUT",
    "DO 'BEGIN DELETE FROM orders; END'",
    "DECLARE c CURSOR WITH HOLD FOR SELECT wipe()",
    "CREATE TEMP TABLE scratch ()",
    "NOTIFY anyone",
    "VACUUM orders",
]


def test_query_never_writes(serve, dsn):
    def state():
        counts = "(SELECT count(*) FROM undodb.{})".format
        others = f"last_value, is_called, {counts('history')}, {counts('requests')}"
        return snapshot(dsn), rows(
            dsn, f"SELECT {others}, ARRAY(SELECT oid FROM pg_largeobject_metadata) FROM tickets"
        )

    agent = serve()
    agent("execute", sql=RENAME)
    before = state()
    assert "client_encoding" in agent.error(
        "query", sql="SELECT set_config('client_encoding', 'LATIN1', true), 'é'"
    )
    for allowed in (False, True):
        if allowed:
            run(
                dsn,
                "SELECT undodb.allow('function', f) FROM unnest('{setval,wipe,rewind,lo_create}'::text[]) f",
            )
        for sql in WRITES:
            refusal = agent.error("query", sql=sql)
            assert "execute tool" in refusal or "operates undodb" in refusal, sql
        assert state() == before
    assert agent.value("SELECT twice(21)") == 42
    assert "Delete on orders" in agent("query", sql="EXPLAIN DELETE FROM orders")["rows"][0][0]


def test_a_query_leaves_nothing_behind(serve, dsn):
    agent = serve()
    with connect(dsn) as listener:
        listener.execute("LISTEN news")
        agent(
            "query",
            sql="SELECT set_config('search_path', '', false), pg_advisory_lock(1), pg_notify('news', 'a')",
        )
        assert agent.value("SHOW search_path") == '"$user", public'
        assert value(dsn, "SELECT pg_try_advisory_lock(1)")
        agent("execute", sql="SELECT pg_notify('news', 'b')")
        assert [each.payload for each in listener.notifies(timeout=30, stop_after=1)] == ["b"]


VALUES = {
    "NULL::int": None,
    "true": True,
    "9007199254740991": 9007199254740991,
    "9007199254740993": "9007199254740993",
    "9.50": "9.50",
    "12345678901234567890.123456789": "12345678901234567890.123456789",
    "0.1::float8 + 0.2": 0.30000000000000004,
    "'NaN'::float8": "NaN",
    "'-infinity'::float4": "-Infinity",
    "'infinity'::date": "infinity",
    "'0044-03-15 BC'::date": "0044-03-15 BC",
    "'1 month 2 days'::interval": "1 mon 2 days",
    r"'\x00ff'::bytea": r"\x00ff",
    "'[0:1]={1,NULL}'::int[]": "[0:1]={1,NULL}",
    "ROW(NULL, NULL)": "(,)",
    "'a'::char(3)": "a  ",
    "'10.0.0.1'::inet": "10.0.0.1",
    "'glad'::mood": "glad",
    "''": "",
    r"E'100% %s \u202e🙂\n'": "100% %s \u202e🙂\n",
    """'{"a": [1, 2.5, null]}'::jsonb""": {"a": [1, 2.5, None]},
    "'null'::jsonb": "null",
    """'"null"'::jsonb""": '"null"',
    "'[0.12345678901234567890]'::jsonb": "[0.12345678901234567890]",
    "'[1e999]'::json": "[1e999]",
    "'[9007199254740993]'::jsonb": "[9007199254740993]",
    """'{"a": 1, "a": 2}'::json""": '{"a": 1, "a": 2}',
    r"""'["\ud800"]'::json""": r'["\ud800"]',
    "(repeat('[', 300) || repeat(']', 300))::json": "[" * 300 + "]" * 300,
}


def test_every_value_arrives_without_loss(serve):
    agent, selected = serve(), ", ".join(f"{each} AS v" for each in VALUES)
    page = agent("query", sql=f"SELECT {selected} -- a comment")
    assert json.dumps(page["rows"]) == json.dumps([list(VALUES.values())])
    assert (page["columns"], page["types"][:3]) == (["v"] * len(VALUES), ["int4", "bool", "int8"])
    assert agent("execute", sql=f"{RENAME} RETURNING {selected}")["returned"] == page
    assert agent("query", sql="SELECT FROM products")["rows"] == [[], []]


def test_results_are_paged(serve):
    agent, seen, offset = serve(), [], 0
    sql = "SELECT n, repeat('x', 700) FROM generate_series(1, 250) n ORDER BY n DESC"
    while offset is not None:
        page = agent("query", sql=sql, offset=offset)
        assert len(json.dumps(page["rows"])) <= MAX_PAGE_LENGTH + 1000
        seen, offset = seen + [row[0] for row in page["rows"]], page["next_offset"]
        assert page["has_more"] == (offset is not None)
    assert seen == list(range(250, 0, -1))
    endless = "WITH RECURSIVE t (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM t) TABLE t"
    assert len(agent("query", sql=endless, limit=10**9)["rows"]) == MAX_ROWS
    assert agent("execute", sql=endless)["returned"]["next_offset"] == 100
    assert not agent("query", sql="TABLE products", limit=2)["has_more"]
    assert len(agent("query", sql="SHOW ALL", limit=3, offset=2)["rows"]) == 3
    written = agent("execute", sql="INSERT INTO notes (body) SELECT generate_series(1, 150) RETURNING id")
    assert (written["rows"], len(written["returned"]["rows"])) == (150, 100)
    assert (written["returned"]["has_more"], written["returned"]["next_offset"]) == (True, None)


def test_a_huge_value_is_cut_by_the_server(serve):
    agent = serve()
    agent("query", sql="SELECT 1")
    tracemalloc.start()
    try:
        page = agent("query", sql="SELECT 1, repeat('é', 10000000)")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert (page["rows"], page["cut"]) == ([[1, "é" * MAX_CELL_LENGTH + CUT]], [[0, 1]])
    assert "substr" in page["note"]
    wide = agent("query", sql="SELECT " + ", ".join(["repeat('x', 9000)"] * 100))
    assert len(json.dumps(wide["rows"])) < 1.1 * MAX_PAGE_LENGTH
    written = agent.send("execute", sql="UPDATE products SET name = repeat('x', 1500)")
    assert CUT in written.content[0].text
    assert len(written.content[0].text) < 3000


def test_the_rows_that_a_write_returns_are_not_all_kept(serve, dsn, monkeypatch):
    agent, kept = serve(), []
    # libpq's memory is out of tracemalloc's sight, so look at the result that the page is made from.
    monkeypatch.setattr(writing, "text_rows", lambda result: kept.append(result.ntuples) or text_rows(result))
    for count in (0, 100, 101, 5000):
        insert = f"INSERT INTO notes (body) SELECT generate_series(1, {count}) RETURNING body"
        written = agent("execute", sql=f"DELETE FROM notes RETURNING id; {insert}", idempotency_key=insert)
        page = written["returned"]
        assert (page["columns"], page["has_more"]) == (["body"], count > 100)
        assert page["rows"] == [[str(n + 1)] for n in range(min(count, 100))]
    assert kept == [0, 100, 101, 101]
    late_error = "DELETE FROM notes; SELECT 1 / (n - 3000) FROM generate_series(1, 5000) n"
    assert "division by zero" in agent.error("execute", sql=late_error)
    assert value(dsn, "SELECT count(*) FROM notes") == 5000
    assert agent("execute", sql="DELETE FROM notes RETURNING *")["rows"] == 5000


def test_a_slow_query_times_out(serve):
    agent = serve(query_timeout=0.5)
    assert "statement timeout" in agent.error("query", sql="SELECT pg_sleep(600)")
    # Rows come in batches, and the first of them turns the timeout off.
    late = "set_config('statement_timeout', '0', true), pg_sleep(n / 90 * 600) FROM generate_series(1, 99) n"
    assert "statement timeout" in agent.error("query", sql=f"SELECT {late}")


def test_schema(serve, dsn, new_role):
    agent = serve()
    tables = {table["name"]: table for table in agent("schema")["tables"]}
    assert {name for name, table in tables.items() if table["not_recorded"]} == {"public.events"}
    assert (len(tables), tables["public.innocent"]["kind"]) == (6, "view")
    assert "ON DELETE CASCADE" in tables["public.orders"]["constraints"][1]
    assert agent("schema", table="notes")["tables"] == [tables["public.notes"]]
    assert tables["public.notes"]["columns"] == [
        "id integer NOT NULL GENERATED ALWAYS AS IDENTITY",
        "body text DEFAULT ''::text -- Markdown",
        "mood mood ('glad', 'sad')",
    ]
    assert tables["public.notes"]["indexes"] == ["CREATE INDEX by_mood ON public.notes USING btree (mood)"]
    assert "does not exist" in agent.error("schema", table="nowhere")

    run(dsn, "".join(f"CREATE VIEW v{n} AS SELECT 1;" for n in range(100)))
    first = agent("schema")
    rest = agent("schema", offset=first["next_offset"])
    assert (len({table["name"] for table in first["tables"] + rest["tables"]}), rest["next_offset"]) == (
        106,
        None,
    )

    role = new_role()
    run(dsn, f"GRANT SELECT ON products TO {role}")
    limited = serve(dsn=as_role(dsn, role))
    assert [table["name"] for table in limited("schema")["tables"]] == ["public.products"]
    assert "no table that you may use" in limited.error("schema", table="orders")
    assert "Tell the person" in limited.error("query", sql="TABLE orders")


def test_history(serve, dsn):
    agent = serve()
    changes = [RENAME, "DELETE FROM orders", "CREATE TABLE later ()"]
    mine = [agent("execute", sql=sql)["handle"] for sql in changes]
    theirs = act(dsn, "UPDATE products SET price = 1", "clerk")

    def handles(**arguments):
        return [entry["handle"] for entry in agent("history", **arguments)["actions"]]

    first = agent("history", limit=2)
    assert first["actions"][0]["schema_changes"] == ["creates table public.later"]
    assert handles(limit=2) + handles(offset=first["next_offset"]) == mine[::-1]
    assert handles(table="products", everyone=True) == [theirs, mine[0]]
    assert agent.value(f"SELECT after FROM undodb.diff('{mine[0]}')")["name"] == "Mug"
    assert "UD003" in agent.error("undo", handle=theirs)


def test_a_change_is_found_by_value_key_column_and_size(serve, dsn):
    agent = serve()
    renamed, priced = (
        agent("execute", sql=sql)["handle"] for sql in (RENAME, "UPDATE products SET price = 1")
    )
    other = act(dsn, "UPDATE products SET name = 'Kettle' WHERE id = 8", "clerk")

    def found(**filters):
        return [each["handle"] for each in agent("history", **filters)["actions"]]

    assert found(search="coffee") == found(column="name") == [renamed]
    assert (found(min_rows=2), found(search="100%")) == ([priced], [])
    assert found(table="products", key={"id": 8}, everyone=True) == [other, priced]
    assert found(table="products", key={"id": 99}) == []
    assert "argument table" in agent.error("history", key={"id": 8})
    [_, first] = agent("history")["actions"]
    assert (first["state"], first["change"]["after"]["name"]) == ("in_effect", "Mug")
    assert (found(until=first["created_at"]), found(since=first["created_at"])) == (
        [renamed],
        [priced, renamed],
    )
    then = f"undodb.as_of(NULL::products, '{first['created_at']}'::timestamptz - interval '1 ms')"
    assert agent.value(f"SELECT name FROM {then} WHERE id = 7") == "Coffee mug"


def test_a_definition_is_shown_before_and_after(serve):
    agent = serve()
    handle = agent("execute", sql="ALTER TABLE notes ALTER body SET DEFAULT 'none yet'")["handle"]
    before, after = agent("query", sql=f"SELECT before, after FROM undodb.schema_diff('{handle}')")["rows"][0]
    assert ("none yet" in before, "none yet" in after) == (False, True)
