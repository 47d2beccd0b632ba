"""task and effect: what agents' tasks and tool calls have come to, and a person's word on them."""

from enum import StrEnum
from typing import Annotated

import typer

from undodb._shared import times
from undodb._shared.database import (
    Connection,
    Row,
    connect,
    full_handle,
    full_task_handle,
    rows,
    schema_changes_of,
    value,
)
from undodb._shared.problems import NotFound
from undodb._shared.text import shortened, who
from undodb.cli import render
from undodb.cli.jsonio import answer, emit
from undodb.cli.options import Dsn, Json, Limit
from undodb.cli.terminal import quote, say, table
from undodb.models import TaskState

TaskId = Annotated[str, typer.Argument(metavar="ID", help="A task's handle, its start, or its key.")]

_TASKS = """
    SELECT * FROM undodb.tasks
    WHERE (%(actor)s::text IS NULL OR actor = %(actor)s) AND (%(state)s::text IS NULL OR state = %(state)s)
    LIMIT %(limit)s
"""
_EFFECTS = """
    SELECT * FROM undodb.effects
    WHERE %(all)s OR state IN ('held', 'running', 'unknown', 'compensating')
       OR (error IS NOT NULL AND state <> 'cancelled')
    ORDER BY created_at DESC LIMIT %(limit)s
"""


class Outcome(StrEnum):
    DONE = "done"
    CANCELLED = "cancelled"
    RETRY = "retry"


def list_tasks(
    actor: Annotated[str | None, typer.Option(metavar="NAME", help="Only this actor's.")] = None,
    state: Annotated[TaskState | None, typer.Option(help="Only those in this state.")] = None,
    limit: Limit = 20,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """List tasks, newest first."""
    with connect(dsn) as conn:
        found = rows(conn, _TASKS, {"actor": actor, "state": state and state.value, "limit": limit or None})
    if as_json:
        emit(found)
        return
    for task in found:
        say((task["handle"], "cyan"), "  ", times.shown(task["created_at"]), "  ", render.state_of(task))
        say(
            "  ",
            who(task["actor"], task["db_user"]),
            "  ",
            (shortened(" ".join(task["goal"].split()), 200), "dim"),
        )
    if not found:
        say("No tasks.")


def show_task(task_id: TaskId, dsn: Dsn = None, as_json: Json = False) -> None:
    """Show a task, its steps and what remains of it."""
    with connect(dsn) as conn:
        task = _task(conn, task_id)
        steps = rows(
            conn,
            "SELECT * FROM undodb._history_of(%s::text[]) ORDER BY created_at",
            [task["actions"]],
        )
        effects = rows(
            conn, "SELECT * FROM undodb.effects WHERE task = %s ORDER BY created_at", [task["handle"]]
        )
        reshaped = schema_changes_of(conn, steps)
    if as_json:
        emit(task | {"steps": steps, "effects": effects})
        return
    say(("Task ", "bold"), (task["handle"], "cyan"), "  ", render.state_of(task))
    facts = {
        "by": who(task["actor"], task["db_user"]),
        "key": task["key"],
        "began": times.shown(task["created_at"]),
        "ended": task["ended_at"] and times.shown(task["ended_at"]),
        "reviewed by": task["reviewed_by"],
        "resolved by": task["resolved_by"],
    }
    lines = [*facts.items(), *(("because", each) for each in task["reasons"])]
    lines += [("remains", each) for each in task["remaining"]]
    table([], [[(name, "dim"), fact] for name, fact in lines if fact], indent="  ")
    quote(task["goal"])
    if steps:
        say()
        render.history(steps, reshaped)
    if effects:
        say()
        render.tool_calls(effects)
    if task["state"] == TaskState.IN_REVIEW:
        say()
        say(f"To see its rows: undodb show {task['handle']}")
        say(f"To answer: undodb task keep {task['handle']}, or undodb task roll-back {task['handle']}")
        say(f"With no answer by {times.shown(task['review_until'])}, it is rolled back.")
    if task["state"] == TaskState.NEEDS_ATTENTION:
        say()
        say(f"To try again: undodb undo {task['handle']} [--on-conflict skip|merge]")
        say(f"Once it is dealt with by hand: undodb task resolve {task['handle']}")


def keep_task(task_id: TaskId, dsn: Dsn = None, as_json: Json = False) -> None:
    """Keep a task that is in review."""
    with connect(dsn) as conn:
        handle = _task(conn, task_id)["handle"]
        sends_at = value(conn, "SELECT undodb.keep_task(%s::text)", [handle])
        task = _task(conn, handle) | {"sends_at": sends_at}
    answer(as_json, task, (handle, "cyan"), " is ", render.state_of(task), ".")
    if sends_at and not as_json:
        say(f"Its held calls wait until {times.shown(sends_at)}. To stop them: undodb undo {handle}")
        say("An undo that meets a conflict stops nothing. Then add: --on-conflict skip")


def roll_back_task(
    task_id: TaskId,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="What the agent is told.")] = None,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Roll back a task that is in review."""
    with connect(dsn) as conn:
        handle = _task(conn, task_id)["handle"]
        conn.execute("SELECT undodb.roll_back_task(%s::text, %s)", [handle, reason])
        task = _task(conn, handle)
    whole = task["state"] == TaskState.ROLLED_BACK
    answer(as_json, task, (handle, "cyan"), " is rolled back." if whole else " is rolled back, except that:")
    for line in [] if as_json else task["remaining"]:
        say("  ", line)


def resolve_task(task_id: TaskId, dsn: Dsn = None, as_json: Json = False) -> None:
    """Say that what remained of a task has been dealt with by hand."""
    with connect(dsn) as conn:
        handle = _task(conn, task_id)["handle"]
        conn.execute("SELECT undodb.resolve_task(%s::text)", [handle])
        task = _task(conn, handle)
    answer(as_json, task, (handle, "cyan"), " is ", render.state_of(task), ".")


def list_effects(
    every: Annotated[bool, typer.Option("--all", help="Also those that are settled.")] = False,
    limit: Limit = 20,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """List the tool calls that wait, have failed or need a person, newest first."""
    with connect(dsn) as conn:
        found = rows(conn, _EFFECTS, {"all": every, "limit": limit or None})
    if as_json:
        emit(found)
        return
    render.tool_calls(found)
    say(
        "To cancel: undodb undo HANDLE. To settle: undodb effect resolve HANDLE OUTCOME"
        if found
        else "No effects."
    )


def resolve_effect(
    handle: Annotated[str, typer.Argument(metavar="HANDLE", help="An effect's handle, or its start.")],
    outcome: Annotated[
        Outcome, typer.Argument(help="It has happened; it has not and shall not; or try again.")
    ],
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Settle a call that failed or is unknown, or a compensation that failed."""
    with connect(dsn) as conn, conn.transaction():
        full = full_handle(conn, handle)
        conn.execute("SELECT undodb.resolve_effect(%s::text, %s)", [full, outcome.value])
        [effect] = rows(conn, "SELECT * FROM undodb.effects WHERE handle = %s", [full])
    answer(as_json, effect, (full, "cyan"), " is ", render.state_of(effect), ".")


def _task(conn: Connection, given: str) -> Row:
    keyed = rows(conn, "SELECT * FROM undodb.tasks WHERE key = %s LIMIT 1", [given])
    found = keyed or rows(
        conn, "SELECT * FROM undodb.tasks WHERE handle = %s", [full_task_handle(conn, given)]
    )
    if not found:
        raise NotFound(f"No task that you may see has the handle {given}. See: undodb task list")
    return found[0]
