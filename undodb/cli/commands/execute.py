"""exec and preview, which go through the wrapper as an agent does."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import psycopg
import typer
from psycopg.pq import TransactionStatus

import undodb
from undodb._shared.dsn import conninfo, unreachable
from undodb.cli import render
from undodb.cli.failures import Failure, Status
from undodb.cli.jsonio import emit
from undodb.cli.options import Dsn, Json
from undodb.cli.results import result_sets
from undodb.cli.source import read_sql
from undodb.cli.terminal import progress, say
from undodb.errors import ApprovalRequired
from undodb.models import Request

Sql = Annotated[str | None, typer.Argument(metavar="SQL", help="The statements, or - for standard input.")]
File = Annotated[
    Path | None, typer.Option("--file", "-f", readable=False, help="Read the statements from a file.")
]
Actor = Annotated[
    str | None, typer.Option(metavar="NAME", help="The name in the history. Default: the login role.")
]

# Scripts written for psql fail with advice that suits a Python programmer, or with none.
_FOR_PSQL = {
    "use copy() instead": "COPY FROM STDIN and TO STDOUT do not work here. Use INSERT or SELECT, or psql.",
    'at or near "\\"': "{}. Backslash commands are psql's own: remove them, or use psql.",
}


def exec_(
    sql: Sql = None, file: File = None, actor: Actor = None, dsn: Dsn = None, as_json: Json = False
) -> None:
    """Run SQL as one action, and print the handle that undoes it."""
    text = read_sql(sql, file)
    with _guarded(dsn, actor) as conn:
        try:
            with progress("Running"):
                cursor = conn.execute(text)
        except ApprovalRequired as held:
            if request := getattr(held, "request", None):
                raise _held(request, as_json) from None
            raise
        if conn.info.transaction_status != TransactionStatus.IDLE:
            raise Failure("The SQL leaves a transaction open, so that was rolled back. End it with COMMIT.")
        action, results = cursor.action, result_sets(cursor)

    if as_json:
        outcome = dict(action) if action else {"handle": None, "tier": "safe"}
        emit({**outcome, "results": [result.as_json() for result in results]} if action or results else None)
        return
    for result in results:
        result.print()
    if action:
        render.action(action)
    elif not results:
        say("Nothing changed.")


def preview(
    sql: Sql = None, file: File = None, actor: Actor = None, dsn: Dsn = None, as_json: Json = False
) -> None:
    """Show what SQL would do, and change nothing."""
    text = read_sql(sql, file)
    with _guarded(dsn, actor) as conn, progress("Rehearsing"):
        found = conn.preview(text)
    (emit if as_json else render.preview)(found)


@contextmanager
def _guarded(dsn: str | None, actor: str | None) -> Iterator[undodb.Connection[Any]]:
    try:
        conn = undodb.connect(conninfo(dsn), actor=actor, autocommit=True)
    except psycopg.OperationalError as error:
        raise unreachable(dsn, error) from None
    with closing(conn):
        try:
            yield conn
        except psycopg.Error as error:
            for sign, advice in _FOR_PSQL.items():
                if sign in str(error):
                    raise Failure(advice.format(error)) from None
            raise


def _held(request: Request, as_json: bool) -> Failure:
    (emit if as_json else render.request)(request)
    return Failure(
        f"Not run: it needs approval. Send it again after an operator runs: undodb approve {request.id}",
        Status.APPROVAL_REQUIRED,
    )
