"""run, which makes all that one command does to the database one task."""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import closing, suppress
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import psycopg
import typer

import undodb
from undodb._shared.database import Row, connect, rows, schema_changes_of
from undodb._shared.dsn import conninfo, unreachable
from undodb._shared.text import counted, extent, shortened
from undodb.cli.commands.proxy import Actor, Wait, opened
from undodb.cli.failures import Status
from undodb.cli.options import Dsn
from undodb.cli.task_options import (
    TaskInvariant,
    TaskJudge,
    TaskMaxRows,
    TaskRules,
    TaskTable,
    TaskUsual,
    task_checks,
)
from undodb.cli.terminal import say
from undodb.drivers.proxy.server import Settings
from undodb.models import TaskState
from undodb.tasks.task import Task

_STEPS = """
    SELECT * FROM undodb._history_of((SELECT actions FROM undodb.tasks WHERE handle = %s)) ORDER BY created_at
"""
_PENDING = (
    "SELECT id, reasons FROM undodb.requests WHERE id = ANY (%s) AND status = 'pending' ORDER BY created_at"
)
_MOST_LISTED = 10
_NOT_FOUND = 127
_STATUSES = {TaskState.KEPT: 0, TaskState.IN_REVIEW: Status.APPROVAL_REQUIRED}


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="A program and its arguments.")
    ],
    actor: Actor = "run",
    goal: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What the task is for. Default: the program's name.")
    ] = None,
    rollback_on_failure: Annotated[
        bool, typer.Option("--rollback-on-failure", help="Take it all back if the command fails.")
    ] = False,
    wait: Wait = 0,
    task_usual: TaskUsual = False,
    task_max_rows: TaskMaxRows = None,
    task_table: TaskTable = None,
    task_invariant: TaskInvariant = None,
    task_rules: TaskRules = None,
    task_judge: TaskJudge = None,
    dsn: Dsn = None,
) -> None:
    """Run a command through the gate, and print the one handle that undoes all that it did."""
    from undodb.cli import asking, child  # They need a POSIX system, which the other commands do not.

    checks = task_checks(task_max_rows, task_table, task_invariant, task_rules, task_judge, task_usual)
    if shutil.which(command[0]) is None:
        say(
            ("error: ", "bold red"),
            f"No program is called {command[0]!r}. Check its name, and PATH.",
            err=True,
        )
        raise typer.Exit(_NOT_FOUND)
    try:
        conn = undodb.connect(conninfo(dsn), actor=actor, autocommit=True)
    except psycopg.OperationalError as error:
        raise unreachable(dsn, error) from None
    asker = asking.Asker()
    task = conn.task(_goal_of(command) if goal is None else goal, rules=checks.rules, judge=checks.judge)
    with closing(conn), suppress(undodb.TaskRejected), task:
        settings = Settings(port=0, actor=actor, wait=wait, ask=asker, task=conn._guard.task, idle_seconds=0)
        with opened(dsn, settings) as proxy:
            say(("undodb: task ", "dim"), (task.handle, "cyan"), err=True)
            try:
                status = child.run(command, child.environment(os.environ, proxy.url, proxy.upstream))
            finally:
                asker.has_ended = True
        if status and rollback_on_failure:
            task.roll_back(f"its command failed with status {status}")
    _summarize(dsn, task, asker.requests)
    raise typer.Exit(status or _STATUSES.get(task.state, Status.ERROR))


def _goal_of(command: list[str]) -> str:
    """The program and its leading words. Other arguments may hold SQL with literals, or a secret."""
    words = takewhile(re.compile(r"\w[\w./-]*(:\w+)?").fullmatch, command[1:4])
    return " ".join(["Run", Path(command[0]).name, *words])


def _summarize(dsn: str | None, task: Task, requests: Collection[str]) -> None:
    with connect(dsn) as conn:
        steps = rows(conn, _STEPS, [task.handle])
        pending = rows(conn, _PENDING, [list(requests)])
        changes = [each for listed in schema_changes_of(conn, steps).values() for each in listed]
    for request in pending:
        reasons = shortened("; ".join(request["reasons"]), 300)
        _tell(
            f"a statement was held, because {reasons}. To allow it next time: undodb approve {request['id']}"
        )
    if task.state not in _STATUSES:
        outcome = (
            "all that it did was taken back" if task.state is TaskState.ROLLED_BACK else "it was not kept"
        )
        _tell(
            f"{outcome}, because {'; '.join(task.reasons)}.", *(f"remains: {each}" for each in task.remaining)
        )
        _tell(f"see: undodb task show {task.handle}")
    elif not steps:
        _tell(f"nothing was changed in task {task.handle}")
    else:
        _list_changes(steps, changes)
        if task.state is TaskState.IN_REVIEW:
            _tell(
                f"a person must review it, because {'; '.join(task.reasons)}.",
                f"undodb task show {task.handle}",
            )
        say(("undodb: ", "dim"), "to take it back: undodb undo ", (task.handle, "cyan"), err=True)


def _list_changes(steps: list[Row], changes: list[str]) -> None:
    details = changes[:_MOST_LISTED]
    if len(changes) > _MOST_LISTED:
        details.append(f"and {len(changes) - _MOST_LISTED:,} more")
    changed = extent(sum(step["rows"] or 0 for step in steps), changes)
    _tell(f"{counted(len(steps), 'statement')} changed {changed}.", *details)
    if lasting := sum(step["undo_until"] is None for step in steps):
        _tell(f"{lasting:,} of them cannot be undone, so an undo needs --on-conflict skip.")


def _tell(line: str, *details: str) -> None:
    say(("undodb: ", "dim"), line, err=True)
    for detail in details:
        say("  ", detail, err=True)
