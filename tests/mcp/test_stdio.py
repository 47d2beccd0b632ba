"""`undodb mcp` as a client starts it."""

# ruff: noqa: F811  # The fixtures are imported.

import itertools
import json
import os
import re
from datetime import datetime

import psycopg
import pytest
import typer
from psycopg.conninfo import make_conninfo

from tests.support.cli_harness import NAME, RENAME, cli, finish, spawn
from tests.support.harness import act, as_role, rows, snapshot, value
from tests.support.mcp_harness import dsn, serve, wait_for_blocked  # noqa: F401
from tests.support.paths import ROOT
from undodb.cli.app import _app
from undodb.mcp import asking, pages

pytestmark = pytest.mark.any_postgres

META = "undodb/reversibility"
TASKS = "SELECT state, reasons FROM undodb.tasks ORDER BY created_at"


def test_the_whole_story(serve, dsn):
    agent = serve(flags=["--actor", "support-bot"])
    tools = {tool.name: tool for tool in agent.portal.call(agent.client.list_tools).tools}
    readers = {name for name, tool in tools.items() if tool.annotations.read_only_hint}
    assert readers == {"query", "preview", "history", "schema", "request_status"}
    assert tools.keys() - readers == {"execute", "undo", "begin_task", "finish_task"}
    assert all(tools[name].annotations.destructive_hint for name in ("execute", "undo"))

    result = agent.send("execute", sql=RENAME)
    renamed = result.structured_content
    assert rows(dsn, "SELECT handle, actor, tier, undo_until FROM undodb.history") == [
        (renamed["handle"], "support-bot", renamed["tier"], datetime.fromisoformat(renamed["undo_until"]))
    ]
    stated = result.meta[META]
    assert all(stated[key] == renamed[key] for key in ("handle", "tier", "undo_until"))
    assert agent.value(NAME) == "Mug"
    assert agent(stated["undo"]["tool"], **stated["undo"]["arguments"])["status"] == "undone"
    assert agent.value(NAME) == "Coffee mug"

    handle = agent("execute", sql=RENAME)["handle"]
    act(dsn, "UPDATE products SET price = 11 WHERE id = 7", "clerk")
    conflict = agent.error("undo", handle=handle)
    assert all(words in conflict for words in ("UD001", "public.products", "clerk", "merge"))
    assert agent.value(NAME) == "Mug"
    agent("undo", handle=handle, on_conflict="merge")
    assert rows(dsn, "SELECT name, price FROM products WHERE id = 7") == [("Coffee mug", 11)]

    held = agent.held("DELETE FROM events")
    request = held["request_id"]
    assert f"undodb approve {request}" in held["tell_the_person"]
    assert agent("request_status", request_id=request)["status"] == "pending"
    assert cli("approve", request, "--dsn", dsn).text
    assert agent("request_status", request_id=request)["status"] == "approved"
    assert value(dsn, "SELECT count(*) FROM events") == 2
    result = agent.send("execute", sql="DELETE FROM events")
    assert (result.meta[META]["tier"], "undo" in result.meta[META]) == ("irreversible", False)
    assert value(dsn, "SELECT count(*) FROM events") == 0

    before = snapshot(dsn)
    task = agent("begin_task", goal="Close Grace's account")["handle"]
    for sql in ("DELETE FROM customers WHERE id = 1", RENAME):
        assert agent("execute", sql=sql)["task"] == task
    assert agent.value("SELECT count(*) FROM orders") == 1
    assert agent("finish_task", keep=False, reason="the wrong Grace")["state"] == "rolled_back"
    assert rows(dsn, TASKS) == [("rolled_back", ["the wrong Grace"])]
    assert snapshot(dsn) == before


RULES = """
print("loading")

def chatty(report):
    print("checking", end="")
    return "goal" in report.goal or "it has no goal"

RULES = [chatty]
"""


class Wire:
    """A client of a few lines, which sees every byte that the server writes."""

    def __init__(self, dsn, *flags, **environment):
        self.process = spawn("mcp", "--dsn", dsn, *flags, env=os.environ | environment)
        self.ids = itertools.count()
        client = {"name": "test", "version": "1"}
        self.ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self.send(method="notifications/initialized")

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def ask(self, method, **params):
        self.send(id=next(self.ids), method=method, params=params)
        return json.loads(self.process.stdout.readline())["result"]

    def call(self, tool, **arguments):
        return self.ask("tools/call", name=tool, arguments=arguments)["structuredContent"]


def test_the_operators_rules_and_a_client_that_leaves(dsn, tmp_path):
    (tmp_path / "house.py").write_text(RULES)
    flags = ["--task-rules", "house:RULES", "--task-max-rows", "3", "--task-table", "products"]
    flags += ["--task-invariant", "SELECT count(*) > 0 FROM orders"]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    wire, before = Wire(dsn, *flags, PYTHONPATH=path), snapshot(dsn)
    wire.call("begin_task", goal="Tidy up")
    wire.call("execute", sql="DELETE FROM orders")
    assert len(wire.call("finish_task")["reasons"]) == 4
    wire.call("begin_task", goal="A goal")
    wire.call("execute", sql=RENAME)

    ended = finish(wire.process)
    assert (ended.status, ended.out, ended.err) == (0, "", "loading\nchecking")
    assert rows(dsn, TASKS)[-1] == ("rolled_back", ["its client went away"])
    assert snapshot(dsn) == before


def test_sigterm_in_the_middle_of_a_task(dsn):
    wire, before = Wire(dsn), snapshot(dsn)
    wire.call("begin_task", goal="Tidy up")
    wire.call("execute", sql=RENAME)
    with psycopg.connect(dsn) as blocker:
        blocker.execute("LOCK orders")
        for sql in ("DELETE FROM orders", "DELETE FROM products"):
            wire.send(id=sql, method="tools/call", params={"name": "execute", "arguments": {"sql": sql}})
        wait_for_blocked(dsn, 1)
        wire.process.terminate()
        wire.process.wait(60)
    assert finish(wire.process).err == ""
    assert rows(dsn, "SELECT actor, state FROM undodb.tasks") == [("mcp", "rolled_back")]
    assert snapshot(dsn) == before


def test_wrong_settings_fail_at_the_start(dsn, empty_dsn, new_role):
    assert "undodb install" in cli("mcp", "--dsn", empty_dsn).failure()
    assert "Cannot connect" in cli("mcp", "--dsn", make_conninfo(dsn, dbname="gone")).failure()
    assert "actor's name" in cli("mcp", "--dsn", dsn, "--actor", "").failure()
    assert "UNDODB_APPROVER_DSN" in cli("mcp", "--dsn", as_role(dsn, new_role()), "--elicit").failure()
    assert "PYTHONPATH" in cli("mcp", "--dsn", dsn, "--task-rules", "nowhere:RULES").failure()
    for option in ("--task-rules", "--task-judge"):
        assert "function of a TaskReport" in cli("mcp", "--dsn", dsn, option, "os:sep").failure(2)


def test_the_page_states_the_real_limits_and_every_option():
    page = (ROOT / "docs/mcp.md").read_text(encoding="utf-8")
    limits = (pages.MAX_ROWS, pages.MAX_PAGE_LENGTH, pages.MAX_CELL_LENGTH, asking.MAX_QUESTION_LENGTH)
    served = typer.main.get_command(_app()).commands["mcp"]
    options = [flag for option in served.params for flag in option.opts]
    assert [each for each in (*(f"{limit:,}" for limit in limits), *options) if each not in page] == []
    page += (ROOT / "docs/reversibility.md").read_text(encoding="utf-8")
    for block in re.findall(r"^```json\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        json.loads(block)
