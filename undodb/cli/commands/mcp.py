"""mcp, which serves the database to an agent's client."""

from importlib.util import find_spec
from typing import Annotated

import typer

from undodb.cli.failures import Failure
from undodb.cli.options import Dsn
from undodb.cli.task_options import TaskInvariant, TaskJudge, TaskMaxRows, TaskRules, TaskTable, task_checks
from undodb.mcp.settings import Settings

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
    task_max_rows: TaskMaxRows = None,
    task_table: TaskTable = None,
    task_invariant: TaskInvariant = None,
    task_rules: TaskRules = None,
    task_judge: TaskJudge = None,
    dsn: Dsn = None,
) -> None:
    """Serve the database to an MCP client, over standard input and output."""
    if find_spec("mcp") is None:
        raise Failure("undodb mcp needs the MCP SDK. Run: pip install 'undodb[mcp]'")
    from undodb.mcp.server import serve

    checks = task_checks(task_max_rows, task_table, task_invariant, task_rules, task_judge)
    serve(Settings(dsn, actor, query_timeout, elicit, approver_dsn, *checks))
