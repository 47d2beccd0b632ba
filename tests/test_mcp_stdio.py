"""`undodb mcp` as a client starts it."""

# ruff: noqa: F811  # The fixtures are imported.

from datetime import datetime

from tests.cli_harness import NAME, RENAME, cli
from tests.harness import act, as_role, rows, value
from tests.mcp_harness import dsn, serve  # noqa: F401

META = "undodb/reversibility"


def test_the_whole_story(serve, dsn):
    agent = serve(flags=["--actor", "support-bot"])
    tools = {tool.name: tool for tool in agent.portal.call(agent.client.list_tools).tools}
    readers = {name for name, tool in tools.items() if tool.annotations.read_only_hint}
    assert readers == {"query", "preview", "history", "schema", "request_status"}
    assert tools.keys() - readers == {"execute", "undo"}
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


def test_wrong_settings_fail_at_the_start(dsn, empty_dsn, new_role):
    assert "undodb install" in cli("mcp", "--dsn", empty_dsn).failure()
    assert "Cannot connect" in cli("mcp", "--dsn", f"{dsn}_gone").failure()
    assert "actor's name" in cli("mcp", "--dsn", dsn, "--actor", "").failure()
    assert "UNDODB_APPROVER_DSN" in cli("mcp", "--dsn", as_role(dsn, new_role()), "--elicit").failure()
