"""The SDK's client drives the gateway, in front of real servers."""

# ruff: noqa: F811  # The fixtures are imported.

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.mcp.test_stdio import META, Wire
from tests.mcp.test_writing import Person
from tests.support.cli_harness import NAME, RENAME, cli, finish, wait_until
from tests.support.file_trees import picture, plant
from tests.support.harness import lacks, rows, run, snapshot, value
from tests.support.mcp_harness import EXTRAS, SHOP, dsn, listening, serve  # noqa: F401
from tests.support.paths import ROOT
from undodb import rules

pytestmark = pytest.mark.any_postgres

DESK = f"""
[servers.desk]
command = {json.dumps(sys.executable)}
args = [{json.dumps(str(ROOT / "tests/support/desk_server.py"))}]
env = {{ DESK_LOG = "desk.log" }}
"""
TOOLS = r"""
[servers.desk.tools.search]
tier = "safe"

[servers.desk.tools.open_ticket]
tier = "compensable"
compensate = { tool = "close_ticket", arguments = { id = "$result.ticket.id", note = "$$0" } }

[servers.desk.tools.close_ticket]
hidden = true

[servers.desk.tools.send_email]
hold = "1h"
[[servers.desk.tools.send_email.when]]
tier = "compensable"
arguments.to.pattern = '\w+@example\.com'
arguments.cc = { pattern = '\w+@example\.com', optional = true }

[servers.desk.tools.charge]
tier = "compensable"
key_argument = "key"
check = { "the order exists" = "SELECT EXISTS (SELECT FROM orders WHERE id = %(order)s)" }
compensate = { tool = "close_ticket", arguments = { id = "11" } }
"""
FILESYSTEM = "@modelcontextprotocol/server-filesystem"
EFFECTS = "SELECT tool, state FROM undodb.effects ORDER BY created_at"
DUE_NOW = "UPDATE undodb.tool_calls SET due_at = now() WHERE state = 'held'"
TO_US = {"to": ["ann@example.com"], "body": "Hello"}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "desk.log").touch()
    (tmp_path / "gateway.toml").write_text(DESK + TOOLS)
    return tmp_path / "gateway.toml"


def done(file):
    return (file.parent / "desk.log").read_text().splitlines()


def call(agent, tool, **arguments):
    """undodb's word on a call that must succeed."""
    result = agent.send(tool, **arguments)
    assert not result.is_error, result.content[0].text
    return json.loads(result.content[-1].text)


def approve(dsn, agent, tool, **arguments):
    held = json.loads(agent.error(tool, **arguments))
    assert held["status"] == "held"
    run(dsn, "SELECT undodb.approve(%s::text)", [held["request_id"]])


def test_calls_are_journaled_held_approved_and_taken_back(serve, dsn, file, monkeypatch):
    monkeypatch.setenv("UNDODB_DSN", "secret")
    agent, before = serve(gateway=file), snapshot(dsn)
    tools = {
        each.name: each for each in agent.portal.call(agent.client.list_tools).tools if "desk" in each.name
    }
    assert {name: each.annotations.read_only_hint for name, each in tools.items()} == {
        "desk_search": True,
        **dict.fromkeys(["desk_purge", "desk_open_ticket", "desk_send_email", "desk_charge"], False),
    }
    assert "key" not in str(tools["desk_charge"].input_schema)
    found = json.loads(agent.send("desk_search", words="mug").content[0].text)
    assert (found["found"], found["dsn"], rows(dsn, EFFECTS)) == ("mug", None, [])

    agent("begin_task", goal="Rename the mug")
    opened = agent.send("desk_open_ticket", title="a")
    assert (json.loads(opened.content[0].text), opened.meta[META]["tier"]) == (
        {"ticket": {"id": "#a"}},
        "compensable",
    )
    agent("execute", sql=RENAME)
    assert call(agent, "desk_send_email", **TO_US)["status"] == "scheduled"
    run(dsn, DUE_NOW)
    assert agent("finish_task", keep=False)["state"] == "rolled_back"
    assert (done(file), snapshot(dsn)) == (["open a", "close #a $0"], before)
    assert rows(dsn, EFFECTS) == [("desk.open_ticket", "compensated"), ("desk.send_email", "cancelled")]

    for made in (call(agent, "desk_open_ticket", title="b"), call(agent, "desk_send_email", **TO_US)):
        assert agent("undo", handle=made["handle"])["status"] == "undone"
    assert done(file)[2:] == ["open b", "close #b $0"]

    approve(dsn, agent, "desk_purge")
    purged = call(agent, "desk_purge")
    assert (purged["tier"], "UD007" in agent.error("undo", handle=purged["handle"])) == ("irreversible", True)
    assert "held" in agent.error("desk_purge")
    for stranger in ({"to": ["ann@example.com", "eve@example.org"]}, {"cc": "eve@example.org"}, {"to": []}):
        assert "held" in agent.error("desk_send_email", **TO_US | stranger)
    assert "held" in agent.error("desk_send_email", **TO_US, not_in_the_schema="eve@example.org")
    approve(dsn, agent, "desk_send_email", to=["eve@example.org"], body="Hi")
    call(agent, "desk_send_email", body="Hi", to=["eve@example.org"])
    run(dsn, DUE_NOW)
    wait_until(lambda: done(file)[4:] == ["purge", "mail eve@example.org"])

    assert "needs a title" in agent.error("desk_open_ticket", title="")
    assert "at $.to" in agent.error("desk_send_email", to="ann@example.com", body="")
    assert "the order exists" in agent.error("desk_charge", what="x", order=99)
    assert "Unknown tool" in agent.error("desk_close_ticket", id="#a")
    assert rows(dsn, EFFECTS)[-1] == ("desk.open_ticket", "failed")


def test_a_server_that_dies_in_mid_call(serve, dsn, file):
    agent = serve(gateway=file)
    os.kill(json.loads(agent.send("desk_search", words="").content[0].text)["process"], signal.SIGKILL)
    call(agent, "desk_open_ticket", title="after")

    # Under a key, the call is made again to learn its result, and is then taken back.
    agent("begin_task", goal="Charge")
    assert "may have gone through" in agent.error("desk_charge", what="crash", order=11, key="chosen")
    [_, (key, state)] = rows(dsn, "SELECT handle, state FROM undodb.effects ORDER BY created_at")
    assert (state, agent("finish_task", keep=False)["state"]) == ("unknown", "rolled_back")
    assert done(file)[1:] == [f"charge crash {key}", f"charge crash {key}", "close 11 "]


def test_a_lost_call_without_a_key_is_left_to_a_person(serve, dsn, file):
    file.write_text(f'{DESK}timeout = "3s"\n{TOOLS}')
    agent = serve(gateway=file)
    agent("begin_task", goal="Open tickets")
    assert "may have gone through" in agent.error("desk_open_ticket", title="crash")
    assert "could make it twice" in agent.error("desk_open_ticket", title="crash")
    assert "took too long" in agent.error("desk_open_ticket", title="hang")
    ended = json.loads(agent.error("finish_task", keep=False))
    assert (ended["state"], len(ended["remaining"])) == ("needs_attention", 2)
    assert (done(file), rows(dsn, EFFECTS)) == (
        ["open crash", "open hang"],
        [("desk.open_ticket", "unknown")] * 2,
    )


def test_a_killed_gateways_task_is_replayed_and_a_worker_sends_its_held_call(serve, dsn, file):
    steps = [
        ("begin_task", {"goal": "Open a ticket", "key": "ticket-1"}),
        ("execute", {"sql": "UPDATE products SET price = price + 1"}),
        ("desk_open_ticket", {"title": "a"}),
    ]
    wire = Wire(dsn, "--gateway", file, "--actor", "bot")
    *_, first = [wire.ask("tools/call", name=tool, arguments=arguments) for tool, arguments in steps]
    wire.process.kill()
    finish(wire.process)
    agent = serve(gateway=file)
    *_, again = [agent.send(tool, **arguments) for tool, arguments in steps]
    assert [each.text for each in again.content] == [each["text"] for each in first["content"]]
    call(agent, "desk_send_email", **TO_US)
    assert (agent("finish_task")["tier"], done(file)) == ("compensable", ["open a"])
    agent.portal.call(agent.client.server.tools.close)
    assert value(dsn, "SELECT price FROM products WHERE id = 8") == 25
    run(dsn, DUE_NOW)
    assert cli("worker", "--dsn", dsn, "--once", "--gateway", file, "--json").json["done"] == 1
    assert done(file) == ["open a", "mail ann@example.com"]


def test_a_trusted_server_over_http_states_its_own_undo(serve, dsn, installed, file):
    other = installed(SHOP + EXTRAS, exclude=("events",))
    with listening(other) as upstream:
        entry = f'[servers.db]\nurl = "{upstream.url}"\nheaders.Authorization = "Bearer {upstream.token}"\n'
        file.write_text(entry)
        assert "held" in serve(gateway=file).error("db_query", sql=NAME)
        file.write_text(f"{entry}trusted = true\n")
        person = Person("auto", ("accept", {"approve": False, "reason": "no"}))
        agent = serve(gateway=file, rules=[rules.only_tools()], elicits=True, client=person.client)
        assert agent("db_query", sql=NAME)["rows"] == [["Coffee mug"]]
        assert "begin_task first" in agent.error("db_execute", sql=RENAME)
        agent("begin_task", goal="Rename")
        assert "denied this call: no" in agent.error("db_begin_task", goal="Theirs")
        assert call(agent, "db_execute", sql=RENAME)["tier"] == "compensable"
        assert value(other, NAME) == "Mug"
        assert json.loads(agent.error("finish_task"))["state"] == "rolled_back"
        assert value(other, NAME) == "Coffee mug"

        agent("begin_task", goal="Clear")
        approve(other, agent, "db_execute", sql="DELETE FROM events")
        assert call(agent, "db_execute", sql="DELETE FROM events")["tier"] == "irreversible"
        assert json.loads(agent.error("finish_task"))["state"] == "needs_attention"
    upstream.wait()
    agent("begin_task", goal="Rename")
    assert "cannot be reached" in agent.error("db_execute", sql=RENAME)
    assert rows(dsn, EFFECTS)[-1] == ("db.execute", "failed")


@pytest.mark.outside_tools
def test_the_pages_file_with_the_official_filesystem_server(serve, dsn, file, tmp_path, monkeypatch):
    if not shutil.which("npm"):
        lacks("npm")
    subprocess.run(["npm", "install", "--silent", "--prefix", tmp_path, FILESYSTEM], check=True)
    root = plant(tmp_path / "root")
    monkeypatch.setenv("REPORTS", str(root))
    example = (ROOT / "docs/gateway.md").read_text(encoding="utf-8").split("```toml\n")[1].partition("```")[0]
    file.write_text(example + DESK + TOOLS)
    agent, before = serve(flags=["--gateway", str(file)]), picture(root, times=False)
    notes, moved = str(root / "notes.txt"), str(root / "moved.txt")
    assert agent.send("files_read_text_file", path=notes).structured_content == {"content": "old notes"}

    agent("begin_task", goal="File the notes")
    call(agent, "files_edit_file", path=notes, edits=[{"oldText": "old", "newText": "new"}])
    call(agent, "files_move_file", source=notes, destination=moved)
    call(agent, "desk_send_email", **TO_US)
    assert (root / "moved.txt").read_text() == "new notes"
    assert agent("finish_task", keep=False)["state"] == "rolled_back"
    assert {name: each[3:] for name, each in picture(root, times=False).items()} == {
        name: each[3:] for name, each in before.items()
    }
    assert [state for _, state in rows(dsn, EFFECTS)] == ["compensated", "compensated", "cancelled"]

    approve(dsn, agent, "files_write_file", path=moved, content="written")
    assert not (root / "moved.txt").exists()
    assert call(agent, "files_write_file", path=moved, content="written")["tier"] == "irreversible"
    assert "may have gone through" in agent.error("desk_open_ticket", title="crash")
    assert agent.send("files_read_text_file", path=moved).content[0].text == "written"
    assert "could not first save" in agent.error("files_edit_file", path=f"{moved}.gone", edits=[])


def test_the_shell_over_mcp(serve, dsn, tmp_path):
    root = plant(tmp_path / "root")
    agent, before = serve(shell=root), picture(root)
    result = agent.send("shell", command="rm -rv bin")
    if result.is_error and "no sandbox" in result.content[0].text:
        lacks("bubblewrap")
    assert result.structured_content["changes"] == ["deleted bin", "deleted bin/run"]
    undo = result.meta[META]["undo"]["arguments"]
    (root / "bin").write_text("mine")
    assert "'bin' was changed later" in agent.error("undo", **undo)
    (root / "bin").unlink()
    assert (agent("undo", **undo)["status"], picture(root)) == ("undone", before)
    assert "may use the network" in agent.error("shell", command="true", network=True)
    assert "dry_run" in agent.error("shell", command="rm -r bin", dry_run=True)
    assert "The command is empty" in agent.error("shell", command="")

    task = agent("begin_task", goal="Tidy")["handle"]
    for name in ("empty", "notes.txt"):
        call(agent, "shell", command=f"rm {name}")
    agent("finish_task")
    (root / "empty").write_text("mine")
    partly = agent("undo", handle=task)
    assert (partly["status"], len(partly["skipped"]), (root / "notes.txt").exists()) == ("partial", 1, True)
