"""The commands for tasks, effects and the worker."""

import json

import pytest

from tests.support.cli_harness import cli, finish, spawn
from tests.support.outside_world import World, shop, states  # noqa: F401

pytestmark = pytest.mark.any_postgres


@pytest.fixture
def stuck(dsn, agent):
    """A task that was rolled back after an irreversible call, and before the end of a compensation."""
    world, conn = World(), agent(dsn, on_approval=lambda _: True)
    world.failures["close"] = [OSError("desk \x1b[31mis down")]
    with conn.task("Refund \x1b[2Jorder 1", key="refund-1") as task:
        conn.execute("UPDATE orders SET status = 'refunded' WHERE id = 1")
        world.open_ticket("a")
        world.wire_money(5)
        task.roll_back("wrong order")
    return task


def test_task_list_and_show(dsn, stuck):
    [listed] = json.loads(cli("task", "list", "--state", "needs_attention", "--json", "--dsn", dsn).out)
    assert (listed["handle"], listed["remaining"]) == (stuck.handle, stuck.remaining)
    assert cli("task", "list", "--actor", "other", "--dsn", dsn).out == "No tasks.\n"
    assert "needs_attention" in cli("task", "list", "--dsn", dsn).out

    shown = cli("task", "show", stuck.handle[:8], "--dsn", dsn).out
    assert "\x1b" not in shown
    assert all(part in shown for part in ("wrong order", "is down", "wire_money", "undodb task resolve"))
    by_key = json.loads(cli("task", "show", "refund-1", "--json", "--dsn", dsn).out)
    assert (len(by_key["steps"]), len(by_key["effects"])) == (3, 2)
    assert len(json.loads(cli("show", stuck.handle[:8], "--json", "--dsn", dsn).out)["actions"]) == 3
    assert "undodb task list" in cli("task", "show", "nothing", "--dsn", dsn).err
    assert "Needs attention: 1" in cli("status", "--dsn", dsn).out


def test_a_person_settles_the_effects_and_then_the_task(dsn, stuck):
    assert "resolve them first" in cli("task", "resolve", stuck.handle, "--dsn", dsn).err
    [effect] = json.loads(cli("effect", "list", "--json", "--dsn", dsn).out)
    assert "is compensated" in cli("effect", "resolve", effect["handle"][:8], "done", "--dsn", dsn).out
    assert "is rolled_back" in cli("task", "resolve", stuck.handle, "--dsn", dsn).out
    assert cli("effect", "list", "--dsn", dsn).out == "No effects.\n"


def test_undo_names_the_effects_and_offers_no_redo(dsn, agent):
    handle = agent(dsn).call(World().send_email, "a@example.com").action.handle
    assert "Held: 1 effect" in cli("status", "--dsn", dsn).out
    assert "a@example.com" in cli("show", handle, "--dsn", dsn).out
    out = cli("undo", handle[:8], "--dsn", dsn).out
    assert ("cancelled" in out, "redo" in out) == (True, False)


def test_a_worker_says_which_tool_it_lacks_and_leaves_a_heartbeat(dsn, agent):
    assert "no heartbeat" in cli("status", "--dsn", dsn).out
    agent(dsn).call(World().send_email, "a@example.com")
    outcome = finish(spawn("worker", "--once", "--dsn", dsn))
    assert (outcome.status, "send_email" in outcome.err, states(dsn)) == (0, True, ["held"])
    assert "has stopped, last heartbeat" in cli("status", "--dsn", dsn).out


TWO_OF_A_NAME = "import undodb\nfirst = undodb.tool(lambda: 1)\nsecond = undodb.tool(lambda: 2)\n"


@pytest.mark.parametrize(
    ("source", "module", "complaint"),
    [
        ("", "missing", "No module named 'missing'"),
        ("\n1 / 0", "mine", "mine.py:2"),
        (TWO_OF_A_NAME, "mine.py", "Several tools are named"),
    ],
)
def test_a_worker_with_a_bad_module_says_why(dsn, tmp_path, source, module, complaint):
    (tmp_path / "mine.py").write_text(source)
    outcome = finish(spawn("worker", module, "--once", "--dsn", dsn, cwd=tmp_path))
    assert (outcome.status, complaint in outcome.err, "Traceback" in outcome.err) == (1, True, False)
