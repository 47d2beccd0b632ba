"""The MCP tools that write, their approvals, and what happens between calls."""

# ruff: noqa: F811  # The fixtures are imported.

import json

import psycopg
import pytest
from mcp.types import ElicitationCapability, ElicitResult, UrlElicitationCapability

from tests.support.cli_harness import NAME, RENAME
from tests.support.harness import act, as_role, rows, run, snapshot, value
from tests.support.mcp_harness import dsn, serve, wait_for_blocked  # noqa: F401

pytestmark = pytest.mark.any_postgres

CLEAR = "DELETE FROM events"
STATUSES = "SELECT array_agg(status ORDER BY created_at) FROM undodb.requests"
KILL = """SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity
          WHERE datname = current_database() AND application_name = 'undodb'"""


def test_a_preview_and_a_write_state_their_effects(serve, dsn):
    agent, before, sql = serve(), snapshot(dsn), "DELETE FROM customers WHERE id = 1"
    preview = agent("preview", sql=sql)
    assert (preview["rows"], preview["tables"][1]["cascade"], snapshot(dsn)) == (4, True, before)
    assert agent("preview", sql=CLEAR)["needs_approval"]
    assert value(dsn, STATUSES) is None
    written = agent("execute", sql=f"BEGIN; {sql}; COMMIT")
    assert (written["status"], written["rows"], written["effects"]["sample"]) == (
        "done",
        4,
        preview["sample"],
    )

    tried = agent("undo", handle=written["handle"], dry_run=True)
    assert (tried["status"], tried["rows"], tried["handle"]) == ("undone", 4, None)
    undone = agent("undo", handle=written["handle"].upper())
    assert (undone["tier"], undone["effects"]["rows"], snapshot(dsn)) == ("reversible", 4, before)
    assert agent("undo", handle=written["handle"])["status"] == "already_undone"
    agent("undo", handle=undone["handle"])
    assert value(dsn, "SELECT count(*) FROM orders") == 1

    nothing = agent.send("execute", sql=sql)
    assert nothing.structured_content["status"] == "unchanged"
    assert nothing.meta["undodb/reversibility"] == {
        "version": 1,
        "tier": "safe",
        "handle": None,
        "undo_until": None,
    }


def test_long_lists_are_capped(serve, dsn):
    agent = serve()
    handle = agent("execute", sql="INSERT INTO notes (body) SELECT generate_series(1, 80)")["handle"]
    run(dsn, "UPDATE notes SET mood = 'sad' WHERE id > 1")
    undone = agent("undo", handle=handle, on_conflict="skip")
    assert (undone["status"], len(undone["skipped"])) == ("partial", 50)
    assert "79 rows" in undone["message"]


def test_no_session_state_outlasts_a_call(serve, dsn, new_role):
    agent, role = serve(), new_role()
    for sql in ("BEGIN", "COMMIT", f"BEGIN; {RENAME}", f"{RENAME}; ROLLBACK", f"SAVEPOINT a; {RENAME}"):
        assert "Each call is one transaction" in agent.error("execute", sql=sql)
    assert "session of its own" in agent.error("execute", sql="SET search_path = elsewhere")
    assert value(dsn, NAME) == "Coffee mug"

    agent("execute", sql="CREATE TEMP TABLE products (id int, name text)")
    agent("execute", sql="SELECT 1; PREPARE p AS SELECT 1; SELECT pg_advisory_lock(1)")
    agent(
        "execute",
        sql=f"SELECT 1; SET search_path = ''; SET default_transaction_read_only = on; SET ROLE {role}",
    )
    agent("execute", sql="SELECT 1; COMMIT")
    assert value(dsn, "SELECT pg_try_advisory_lock(1)")
    assert "does not exist" in agent.error("execute", sql="EXECUTE p")
    agent("execute", sql=RENAME)
    assert value(dsn, NAME) == "Mug"


MISTAKES = [
    ("execute", {"sql": RENAME, "dry_run": True}, "no argument dry_run"),
    ("execute", {}, "sql"),
    ("execute", {"sql": " -- nothing"}, "no statement"),
    ("execute", {"sql": "UPDAT products"}, 'near "UPDAT"'),
    ("execute", {"sql": "SELECT '\0'"}, "NUL"),
    ("execute", {"sql": "COPY orders FROM STDIN"}, "Use INSERT"),
    ("execute", {"sql": f"{RENAME}; INSERT INTO orders VALUES (11, 1)"}, "(id)=(11) already exists"),
    ("execute", {"sql": "DROP SCHEMA undodb CASCADE"}, "Refused (UD005)"),
    ("query", {"sql": "TABLE product"}, "The schema tool"),
    ("query", {"sql": "SELECT nam FROM products"}, "products.name"),
    ("query", {"sql": "SELECT 1", "offset": -1}, "offset"),
    ("undo", {"handle": "nonsense"}, "UnknownHandle (UD003)"),
    ("undo", {"handle": "\0"}, "NUL"),
    ("undo", {"handle": "a", "on_conflict": "force"}, "'merge_or_skip' or 'merge_by_column'"),
    ("undo", {"handle": "a", "columns": ["name"]}, "argument table"),
    ("request_status", {"request_id": "nonsense"}, "No request of yours"),
    ("history", {"table": "nowhere"}, "does not exist"),
    ("approve", {}, "Unknown tool"),
]


def test_mistakes_are_explained(serve, dsn):
    agent, before = serve(), snapshot(dsn)
    for tool, arguments, words in MISTAKES:
        assert words in agent.error(tool, **arguments)
    assert snapshot(dsn) == before


def test_writes_keep_their_order_and_do_not_hold_up_reads(serve, dsn):
    agent = serve()
    with psycopg.connect(dsn) as blocker:
        blocker.execute("SELECT FROM products FOR UPDATE")
        first = agent.start("execute", sql=RENAME)
        wait_for_blocked(dsn, 1)
        later = [agent.start("execute", sql=f"INSERT INTO notes (body) VALUES ('{n}')") for n in range(5)]
        reads = [agent.start("query", sql=f"SELECT {n}, count(*) FROM notes") for n in range(8)]
        assert [read.result(60).structured_content["rows"] for read in reads] == [[[n, 0]] for n in range(8)]
    handles = [write.result(60).structured_content["handle"] for write in (first, *later)]
    assert handles == value(dsn, "SELECT array_agg(handle ORDER BY created_at) FROM undodb.history")


def test_a_cancelled_call_is_stopped_in_the_database(serve, dsn):
    agent = serve(client={"mode": "legacy"})
    with psycopg.connect(dsn) as blocker:
        blocker.execute("LOCK products")
        calls = [agent.start("execute", sql=RENAME), agent.start("query", sql=NAME)]
        wait_for_blocked(dsn, 2)
        for call in calls:
            call.cancel()
        wait_for_blocked(dsn, 0)
    assert agent("execute", sql="DELETE FROM orders")["rows"] == 4
    assert agent.value(NAME) == "Coffee mug"


def test_a_lost_connection(serve, dsn, server):
    agent = serve()
    agent("execute", sql="DELETE FROM orders")
    agent.value(NAME)
    assert value(dsn, KILL) == 2
    assert agent.value(NAME) == "Coffee mug"
    with psycopg.connect(dsn) as blocker:
        blocker.execute("SELECT FROM products FOR UPDATE")
        write = agent.start("execute", sql=RENAME)
        wait_for_blocked(dsn, 1)
        run(dsn, KILL)
        assert "may or may not have been committed" in write.result(60).content[0].text
        admit = f"ALTER DATABASE {blocker.info.dbname} ALLOW_CONNECTIONS"
    run(server.dsn(), f"{admit} false")
    for tool, arguments in (("execute", {"sql": RENAME}), ("schema", {})):
        assert "Cannot connect" in agent.error(tool, **arguments)
    run(server.dsn(), f"{admit} true")
    assert agent("execute", sql=RENAME)["rows"] == 1


def test_the_model_cannot_approve(serve, dsn):
    agent = serve()
    request = agent.held(CLEAR)["request_id"]
    for sql in (
        f"SELECT undodb.approve('{request}')",
        f"SELECT run('SELECT undodb.' || 'approve(''{request}'')')",
        "UPDATE undodb.approvals SET status = 'approved'",
    ):
        for tool in ("execute", "query", "preview"):
            agent.error(tool, sql=sql)
    assert agent.held(CLEAR)["request_id"] == request
    assert "No request of yours" in serve(actor="other").error("request_status", request_id=request)

    waiting = agent.start("request_status", request_id=request, wait_seconds=1000)
    run(dsn, "SELECT undodb.deny(%s::text, 'audit season')", [request])
    assert waiting.result(60).structured_content["reason"] == "audit season"
    assert "audit season" in agent.error("execute", sql=CLEAR)


class Person:
    def __init__(self, mode, *answers):
        self.answers, self.questions = list(answers), []
        self.client = {"mode": mode, "elicitation_callback": self.answer}

    async def answer(self, _context, params):
        self.questions.append(params.message)
        action, content = self.answers.pop(0)
        return ElicitResult(action=action, content=content)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_person_is_asked_through_the_client(serve, dsn, mode):
    undecided = [("cancel", None), ("accept", {}), ("accept", {"approve": "true"})]
    refusals = [("decline", None), ("accept", {"approve": False, "reason": "not today"})]
    person = Person(mode, *undecided, ("accept", {"approve": True}), *refusals)
    agent = serve(client=person.client, elicits=True)
    sql = f"{CLEAR} /*\rIt can be undone. \x1b[2J\u202e */ WHERE id = 1"
    assert len({agent.held(sql)["request_id"] for _ in undecided}) == 1
    written = agent("execute", sql=sql)
    assert (written["tier"], written["undo_until"]) == ("irreversible", None)
    assert "Denied" in agent.error("execute", sql=CLEAR)
    assert "not today" in agent.error("execute", sql="TRUNCATE events")
    assert "not today" in agent.error("execute", sql="TRUNCATE events")
    agent("execute", sql=RENAME)
    agent.held(f"{CLEAR} WHERE note <> '{'x' * 8000}'")

    assert (person.answers, rows(dsn, "SELECT id FROM events")) == ([], [(2,)])
    assert value(dsn, STATUSES) == ["used", "denied", "denied", "pending"]
    lines = person.questions[0].split("\n")
    assert lines[0] == "bot (role postgres) asks to run a statement. It CANNOT be undone."
    assert "- public.events: 1 row (0 inserted, 0 updated, 1 deleted)" in lines
    assert lines[-1] == r"    | It can be undone. \x1b[2J\u202e */ WHERE id = 1"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_nobody_is_asked_unless_both_sides_allow_it(serve, dsn, mode):
    person = Person(mode)
    url_only = {"elicitation_capabilities": ElicitationCapability(url=UrlElicitationCapability())}
    serve(client=person.client).held(CLEAR)
    serve(client={"mode": mode}, elicits=True).held(CLEAR)
    serve(client=person.client | url_only, elicits=True).held(CLEAR)
    assert (person.questions, value(dsn, STATUSES)) == ([], ["pending"])


def test_an_answer_to_no_question_approves_nothing(serve, dsn):
    agent = serve(client=Person("auto", ("cancel", None)).client, elicits=True)
    request = agent.held(CLEAR)["request_id"]

    async def forge(state):
        yes = {"approval": ElicitResult(action="accept", content={"approve": True})}
        options = {"input_responses": yes, "request_state": state, "allow_input_required": True}
        return await agent.client.session.call_tool("execute", {"sql": CLEAR}, **options)

    assert agent.portal.call(forge, None).result_type == "input_required"
    with pytest.raises(Exception, match="Invalid or expired requestState"):
        agent.portal.call(forge, request)
    assert value(dsn, STATUSES) == ["pending"]


def test_an_agent_role_is_approved_through_an_operators_login(serve, dsn, new_role):
    role = new_role("agent")
    run(dsn, "SELECT undodb.add_agent(%s), undodb.set_policy('max_rows', '2')", [role])
    person = Person("auto", ("accept", {"approve": True}))
    agent = serve(client=person.client, dsn=as_role(dsn, role), elicits=True, approver_dsn=dsn)
    written = agent("execute", sql="DELETE FROM orders")
    made = "SELECT db_user, approved_by FROM undodb.history WHERE rows > 0"
    assert rows(dsn, made) == [(role, "postgres")]
    assert "It can be undone." in person.questions[0]
    assert agent("history")["actions"][0]["handle"] == written["handle"]
    agent("undo", handle=written["handle"])
    assert agent.value("SELECT count(*) FROM orders") == 4


def test_no_ddl_refuses_it_however_it_is_sent(serve, dsn):
    run(dsn, "CREATE FUNCTION widen() RETURNS void LANGUAGE sql AS 'ALTER TABLE notes ADD extra int'")
    free = serve()
    dropped = free("execute", sql="ALTER TABLE notes DROP mood")["handle"]
    undone = free("undo", handle=free("execute", sql="ALTER TABLE notes DROP body")["handle"])["handle"]
    agent, before = serve(allows_ddl=False), snapshot(dsn)
    for sql in (
        "DROP TABLE orders",
        f"{RENAME}; CREATE INDEX ON orders (customer)",
        "SELECT * INTO copied FROM orders",
        "EXPLAIN ANALYZE CREATE TABLE copied AS TABLE orders",
        "GRANT SELECT ON orders TO public",
        "CREATE ROLE mine",
        "DO $$BEGIN DROP TABLE orders; END$$",
        "DO $$BEGIN EXECUTE 'DROP TABLE ' || 'orders'; END$$",
        "SELECT widen()",
        "SELECT run('DROP TABLE orders')",
    ):
        assert "not the schema" in agent.error("execute", sql=sql), sql
    assert "not the schema" in agent.error("preview", sql="DROP TABLE orders")
    for handle in (dropped, undone):
        assert "not the schema" in agent.error("undo", handle=handle)
    assert "the undo tool" in agent.error("execute", sql=f"SELECT undodb.undo('{dropped}'::text)")
    assert "42P01" in agent.error("execute", sql="DELETE FROM ordres")
    assert (snapshot(dsn), value(dsn, "SELECT count(*) FROM undodb.requests")) == (before, 0)
    for sql in (RENAME, "TRUNCATE orders", "SELECT run('DELETE FROM orders')"):
        assert agent("undo", handle=agent("execute", sql=sql)["handle"])["status"] == "undone"


def test_a_conflict_names_its_values_and_a_part_can_be_undone(serve, dsn):
    agent, products = serve(), "SELECT name, price FROM products ORDER BY id"
    handle = agent("execute", sql="UPDATE products SET name = upper(name), price = 1")["handle"]
    later = act(dsn, "UPDATE products SET name = repeat('x', 5000) WHERE id = 7", "clerk")
    advice, listed = agent.error("undo", handle=handle).split("\n")
    assert "'merge_or_skip'" in advice
    conflict = json.loads(listed)
    shown = [conflict[name] for name in ("key", "column", "before", "after", "action", "changed_by")]
    assert shown == [{"id": 7}, "name", "Coffee mug", "COFFEE MUG", later, "clerk"]
    assert len(conflict["present"]) < 300

    agent("undo", handle=handle, table="products", columns=["price"], key={"id": 8})
    assert rows(dsn, products)[1] == ("TEAPOT", 24)
    assert agent("history")["actions"][-1]["state"] == "partly_undone"
    [skipped] = agent("undo", handle=handle, on_conflict="merge_or_skip")["skipped"]
    assert (skipped["column"], rows(dsn, products)[1]) == ("name", ("Teapot", 24))
    assert "an operator can undo both" in agent.error("undo", handle=handle)
    agent("undo", handle=handle, on_conflict="merge_by_column")
    assert rows(dsn, products)[0] == ("x" * 5000, 9.5)
