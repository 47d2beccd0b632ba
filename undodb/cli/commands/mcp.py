"""mcp, which serves the database to an agent's client."""

import pkgutil
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from undodb import rules
from undodb._shared.text import sentence
from undodb.cli.failures import Failure, Status
from undodb.cli.options import Dsn
from undodb.mcp.settings import Settings
from undodb.tasks.verifier import is_rule

_DEFAULT = Settings()


def mcp(
    actor: Annotated[
        str, typer.Option(metavar="NAME", help="The name in the history. It undoes only its own actions.")
    ] = _DEFAULT.actor,
    query_timeout: Annotated[
        float, typer.Option(min=0, max=86400, metavar="SECONDS", help="For reads; 0 sets none.")
    ] = _DEFAULT.query_timeout,
    elicit: Annotated[
        bool, typer.Option("--elicit", help="Ask the person for approvals in the client's own form.")
    ] = False,
    approver_dsn: Annotated[
        str | None,
        typer.Option(
            metavar="DSN", envvar="UNDODB_APPROVER_DSN", help="For --elicit, if --dsn is not an operator's."
        ),
    ] = None,
    task_max_rows: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="A task may change at most this many rows.")
    ] = None,
    task_table: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="A task may change only these. Repeatable.")
    ] = None,
    task_invariant: Annotated[
        list[str] | None, typer.Option(metavar="SQL", help="Must be true at a task's end. Repeatable.")
    ] = None,
    task_rules: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="A rule, or a list of rules, in Python.")
    ] = None,
    task_judge: Annotated[str | None, typer.Option(metavar="MODULE:NAME", help="A judge of tasks.")] = None,
    dsn: Dsn = None,
) -> None:
    """Serve the database to an MCP client, over standard input and output."""
    if find_spec("mcp") is None:
        raise Failure("undodb mcp needs the MCP SDK. Run: pip install 'undodb[mcp]'")
    from undodb.mcp.server import serve

    if "" in (task_table or ()):
        raise Failure("--task-table is empty. Give it a table's name.", Status.USAGE)
    checks = [rules.invariant(query) for query in task_invariant or ()]
    if task_max_rows is not None:
        checks.append(rules.max_rows(task_max_rows))
    if task_table:
        checks.append(rules.only_tables(*task_table))
    if task_rules is not None:
        found = _imported("--task-rules", task_rules)
        checks += found if isinstance(found, list | tuple) else [found]
    judge = None if task_judge is None else _imported("--task-judge", task_judge)
    if not all(map(is_rule, checks)):
        raise Failure("--task-rules must name a function of a TaskReport, or a list of them.", Status.USAGE)
    if task_judge is not None and not callable(judge):
        raise Failure("--task-judge must name a function of a TaskReport, or an OpenAIJudge.", Status.USAGE)
    serve(Settings(dsn, actor, query_timeout, elicit, approver_dsn, checks, judge))


def _imported(option: str, name: str) -> Any:
    try:
        with redirect_stdout(sys.stderr):  # Stdout is the client's.
            return pkgutil.resolve_name(name)
    except Exception as error:
        raise Failure(
            f"{option} cannot load '{name}': {sentence(f'{type(error).__name__}: {error}')} "
            "Write MODULE:NAME, and put the module's folder on PYTHONPATH."
        ) from None
