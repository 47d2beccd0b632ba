"""salvage: the way to an action's saved rows when no undo is."""

from typing import Annotated

import typer

from undodb._shared.database import connect, full_handle, value
from undodb._shared.text import counted
from undodb.cli.jsonio import emit
from undodb.cli.options import Dsn, Json
from undodb.cli.terminal import say


def salvage(
    handle: Annotated[
        str, typer.Argument(metavar="HANDLE", help="An action's, a transaction's or a task's, or its start.")
    ],
    into: Annotated[
        str, typer.Option(metavar="SCHEMA", help="Where to put the tables. It is made if need be.")
    ],
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Write the old rows that an action saved into plain tables. Nothing else is changed."""
    with connect(dsn) as conn:
        result = value(conn, "SELECT undodb.salvage(%s::text, %s)", [full_handle(conn, handle), into])
    if as_json:
        emit(result)
        return
    for saved in result["tables"]:
        say((saved["table"], "cyan"), f"  {counted(saved['rows'], 'row')}")
    if not result["tables"]:
        say("That action saved no old rows.")
