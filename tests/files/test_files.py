"""The file tools through a connection, a task and a worker."""

import asyncio
import inspect
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import undodb
from tests.support.file_trees import picture, plant
from tests.support.harness import rows, undo
from undodb.files import Files
from undodb.files._changes import MAX_BYTES

pytestmark = pytest.mark.any_postgres

EFFECTS = "SELECT tool, state FROM undodb.effects ORDER BY created_at"


@pytest.fixture
def dsn(installed):
    return installed("CREATE TABLE notes (id int PRIMARY KEY, pin text)")


@pytest.fixture
def conn(dsn):
    with undodb.connect(dsn, actor="bot", autocommit=True) as connection:
        yield connection


@pytest.fixture
def files(tmp_path):
    return Files(plant(tmp_path / "root"))


def test_each_tool_is_undone_at_once(conn, files):
    calls = [
        (
            files.write,
            {"path": "notes.txt", "content": "Grüße\r\n\x00"},
            "notes.txt",
            "Grüße\r\n\x00".encode(),
        ),
        (files.write, {"path": Path("a/b"), "content": b"\xff\x00"}, "a/b", b"\xff\x00"),
        (files.move, {"source": "notes.txt", "destination": "bin/run"}, "bin/run", b"old notes"),
        (files.delete, {"path": "bin/run"}, "bin/run", None),
    ]
    before = picture(files.root)
    for tool, args, path, content in calls:
        action = conn.call(tool, **args).action
        target = files.root / path
        assert (action.tier, target.read_bytes() if target.exists() else None) == ("compensable", content)
        assert conn.undo(action.handle).status == "undone"
        assert picture(files.root) == before
    assert conn.undo(action.handle).status == "already_undone"
    assert list(inspect.signature(files.write).parameters) == ["path", "content"]


def test_a_conflict_clears_when_the_later_change_is_undone(conn, files):
    before = picture(files.root)
    first, second = (conn.call(files.write, path="notes.txt", content=text).action for text in "12")
    with pytest.raises(undodb.Conflict, match=r"notes\.txt"):
        conn.undo(first.handle)
    assert (files.root / "notes.txt").read_text() == "2"
    assert [conn.undo(action.handle).status for action in (second, first)] == ["undone", "undone"]
    assert picture(files.root) == before


def test_a_rejected_task_puts_back_all_but_what_someone_changed(conn, files):
    before = picture(files.root)

    def tidy():
        with conn.task("Tidy up", rules=[lambda _: False]):
            files.write("a/new.txt", "new")
            files.move("a/new.txt", "bin/run")
            files.delete("bin/run")
            files.write("notes.txt", "the agent's")
            (files.root / "notes.txt").write_text("a person's")

    with pytest.raises(undodb.TaskRejected) as rejected:
        tidy()
    assert rejected.value.state == "needs_attention"
    assert "notes.txt" in " ".join(rejected.value.remaining)
    assert (files.root / "notes.txt").read_text() == "a person's"
    assert picture(files.root) | {"notes.txt": None} == before | {"notes.txt": None}


def test_on_an_async_connection(dsn, files):
    async def main():
        async with await undodb.AsyncConnection.connect(dsn, autocommit=True) as conn:
            result = await conn.call(files.delete, path="notes.txt")
            assert not (files.root / "notes.txt").exists()
            assert (await conn.undo(result.action.handle)).status == "undone"

    before = picture(files.root)
    asyncio.run(main())
    assert picture(files.root) == before


def test_a_refused_call_is_not_journaled(dsn, conn, files):
    for args, error in [
        ({"path": "../out", "content": ""}, undodb.Refused),
        ({"path": 7, "content": ""}, TypeError),
        ({"path": "new", "content": 7}, TypeError),
    ]:
        with pytest.raises(error):
            conn.call(files.write, **args)
    with pytest.raises(undodb.Refused, match="outside a task"):
        files.delete("notes.txt")
    assert rows(dsn, EFFECTS) == []


def test_the_largest_file_fits_the_journal(conn, files):
    old, new = bytes(MAX_BYTES), b"\xff" * MAX_BYTES
    (files.root / "big").write_bytes(old)
    conn.undo(conn.call(files.write, path="big", content=new).action.handle)
    assert (files.root / "big").read_bytes() == old


def test_only_a_worker_with_that_root_carries_out_an_undo_from_sql(dsn, conn, files, tmp_path):
    before = picture(files.root)
    handle = conn.call(files.write, path="notes.txt", content="new").action.handle
    other = Files(shutil.copytree(files.root, tmp_path / "copy"))
    both = picture(tmp_path)
    assert undo(dsn, handle)["status"] == "compensating"

    undodb.Worker(dsn, tools=[other.write]).run_once()
    assert picture(tmp_path) == both
    [(state, error)] = rows(dsn, "SELECT state, error FROM undodb.effects")
    assert (state, "the root here is" in error) == ("compensating", True)

    rows(dsn, "SELECT undodb.resolve_effect(%s, 'retry')", [handle])
    undodb.Worker(dsn, tools=[Files(files.root).write]).run_once()
    assert (picture(files.root), rows(dsn, EFFECTS)) == (before, [("files.write", "compensated")])


DIES_AFTER_THE_RENAME = """
import os, signal, sys, undodb, undodb.files
files = undodb.files.Files(sys.argv[2])
with undodb.connect(sys.argv[1], autocommit=True) as conn, conn.task("Rewrite the notes"):
    sys.setprofile(lambda _, event, function: (event, function) == ("c_return", os.replace)
                   and os.kill(os.getpid(), signal.SIGKILL))
    files.write("notes.txt", "new")
"""


def test_a_worker_takes_back_a_write_whose_agent_died_before_recording_it(dsn, files):
    before = picture(files.root)
    agent = subprocess.run([sys.executable, "-c", DIES_AFTER_THE_RENAME, dsn, files.root], check=False)
    assert (agent.returncode, (files.root / "notes.txt").read_text()) == (-signal.SIGKILL, "new")
    rows(dsn, "UPDATE undodb.leases SET expires_at = now()")
    undodb.Worker(dsn, tools=[files.write]).run_once()
    assert (picture(files.root), rows(dsn, "SELECT state FROM undodb.tasks")) == (before, [("rolled_back",)])
