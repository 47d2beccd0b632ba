"""The --task-* options, for the commands that make an agent's work a task."""

import pkgutil
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any, NamedTuple

import typer

from undodb import rules
from undodb._shared.text import sentence
from undodb.cli.failures import Failure, Status
from undodb.tasks.verifier import Judge, Rule, is_rule

_PANEL = "Rules for tasks"


def _option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=_PANEL, **more)


TaskMaxRows = Annotated[int | None, _option("N", "A task may change at most this many rows.", min=0)]
TaskTable = Annotated[list[str] | None, _option("TABLE", "A task may change only these. Repeatable.")]
TaskInvariant = Annotated[list[str] | None, _option("SQL", "Must be true at a task's end. Repeatable.")]
TaskRules = Annotated[str | None, _option("MODULE:NAME", "A rule, or a list of rules, in Python.")]
TaskJudge = Annotated[str | None, _option("MODULE:NAME", "A judge of tasks.")]
TaskUsual = Annotated[
    bool,
    typer.Option(
        "--task-usual",
        help="The recommended rules. They put a doubtful task to a person.",
        rich_help_panel=_PANEL,
    ),
]


class TaskChecks(NamedTuple):
    """What `conn.task` takes."""

    rules: list[Rule]
    judge: Judge | None


def task_checks(
    max_rows: int | None,
    tables: list[str] | None,
    invariants: list[str] | None,
    rules_name: str | None,
    judge_name: str | None,
    usual: bool = False,
) -> TaskChecks:
    if "" in (tables or ()):
        raise Failure("--task-table is empty. Give it a table's name.", Status.USAGE)
    checks = [rules.invariant(query) for query in invariants or ()]
    if max_rows is not None:
        checks.append(rules.max_rows(max_rows))
    if tables:
        checks.append(rules.only_tables(*tables))
    if usual:
        checks += rules.usual()
    if rules_name is not None:
        found = _imported("--task-rules", rules_name)
        checks += found if isinstance(found, list | tuple) else [found]
    judge = None if judge_name is None else _imported("--task-judge", judge_name)
    if not all(map(is_rule, checks)):
        raise Failure("--task-rules must name a function of a TaskReport, or a list of them.", Status.USAGE)
    if judge_name is not None and not callable(judge):
        raise Failure("--task-judge must name a function of a TaskReport, or an OpenAIJudge.", Status.USAGE)
    return TaskChecks(checks, judge)


def _imported(option: str, name: str) -> Any:
    try:
        with redirect_stdout(sys.stderr):  # Stdout is the client's, or the command's.
            return pkgutil.resolve_name(name)
    except Exception as error:
        raise Failure(
            f"{option} cannot load '{name}': {sentence(f'{type(error).__name__}: {error}')} "
            "Write MODULE:NAME, and put the module's folder on PYTHONPATH."
        ) from None
