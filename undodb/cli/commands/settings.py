"""policy, track, allow and mask: what is recorded, asked about and shown."""

from enum import StrEnum
from typing import Annotated

import typer

from undodb._shared.database import Row, connect, rows, value
from undodb.admin.install import switch_recorder
from undodb.cli.commands.columns import table_and_column
from undodb.cli.commands.install import table_progress
from undodb.cli.failures import Failure
from undodb.cli.jsonio import answer, emit
from undodb.cli.options import Dsn, Json
from undodb.cli.terminal import say, table
from undodb.cli.warnings import collect_warnings, warn

Tables = Annotated[list[str], typer.Argument(metavar="TABLE...", help="Names as in SQL.")]
Column = Annotated[str, typer.Argument(metavar="TABLE.COLUMN", help="Names as in SQL; the schema may lead.")]


class Kind(StrEnum):
    FUNCTION = "function"
    TABLE = "table"
    TRIGGER = "trigger"


class Switch(StrEnum):
    ON = "on"
    OFF = "off"


def policy(
    name: Annotated[str | None, typer.Argument(metavar="NAME")] = None,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="VALUE", help="Such as 500, or 48 hours.")
    ] = None,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """List the settings, print one, or change one."""
    with connect(dsn) as conn:
        warnings = collect_warnings(conn)
        if words and name == "recorder":
            with table_progress("Switching") as count:
                switch_recorder(conn, " ".join(words), progress=count)
        elif words:
            conn.execute("SELECT undodb.set_policy(%s, %s)", [name, " ".join(words)])
        warn(warnings)
        settings = {setting["name"]: setting for setting in rows(conn, "SELECT * FROM undodb.policy()")}
    if name is not None and name not in settings:
        raise Failure(f"There is no setting '{name}'. The settings are: {', '.join(settings)}.")
    if as_json:
        emit(list(settings.values()) if name is None else settings[name])
    elif name is None:
        cells = [
            [setting["name"], setting["value"], (setting["meaning"], "dim")] for setting in settings.values()
        ]
        table(["name", "value", "meaning"], cells)
    else:
        say(f"{name} is now " if words else "", settings[name]["value"])


def track(
    tables: Tables,
    dsn: Dsn = None,
    as_json: Json = False,
    agents_only: Annotated[
        bool,
        typer.Option(
            "--agents-only",
            help="Record only agent roles, the gate, and transactions that call begin_action.",
        ),
    ] = False,
) -> None:
    """Record the writes to these tables."""
    with connect(dsn) as conn:
        conn.execute(
            "SELECT undodb.track(name::regclass, %s) FROM unnest(%s::text[]) name", [agents_only, tables]
        )
    done: Row = {"tables": tables, "tracked": True}
    if agents_only:
        text = f"Tracking only agents' writes to {', '.join(tables)}. Other writes there cannot be undone."
        answer(as_json, done | {"agents_only": True}, text)
    else:
        answer(as_json, done, f"Tracking {', '.join(tables)}.")


def untrack(tables: Tables, dsn: Dsn = None, as_json: Json = False) -> None:
    """Stop recording the writes to these tables."""
    with connect(dsn) as conn:
        conn.execute("SELECT undodb.untrack(name::regclass) FROM unnest(%s::text[]) name", [tables])
    answer(
        as_json,
        {"tables": tables, "tracked": False},
        f"Not tracking {', '.join(tables)}. Writes there cannot be undone.",
    )


def event_triggers(
    switch: Annotated[Switch, typer.Argument(metavar="on|off")], dsn: Dsn = None, as_json: Json = False
) -> None:
    """Drop the event triggers, as some providers ask for a major upgrade, or bring them back."""
    wanted = switch is Switch.ON
    with connect(dsn) as conn:
        conn.execute("SELECT undodb.set_event_triggers(%s)", [wanted])
    text = (
        "Event triggers are on."
        if wanted
        else "Event triggers are off. Other clients' schema changes and new tables are not recorded "
        "until: undodb event-triggers on"
    )
    answer(as_json, {"event_triggers": wanted}, text)


def allow(
    kind: Annotated[Kind, typer.Argument(metavar="function|table|trigger")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="As in SQL. A trigger is TABLE.TRIGGER.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take the allowance back.")] = False,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Declare a call or an unrecorded table harmless, or let a trigger fire in an undo."""
    call = "SELECT undodb.disallow(%s, %s)" if remove else "SELECT undodb.allow(%s, %s)"
    with connect(dsn) as conn:
        qualified = value(conn, call, [kind.value, name])
    answer(
        as_json,
        {"kind": kind, "name": qualified, "allowed": not remove},
        f"The {kind} {qualified} is {'no longer ' if remove else ''}allowed.",
    )


def mask(column: Column, dsn: Dsn = None, as_json: Json = False) -> None:
    """Hide a column's values in diffs, previews and messages. Undo still restores them."""
    _set_mask(dsn, column, as_json, masked=True)


def unmask(column: Column, dsn: Dsn = None, as_json: Json = False) -> None:
    """Show a masked column's values again."""
    _set_mask(dsn, column, as_json, masked=False)


def _set_mask(dsn: str | None, column: str, as_json: bool, *, masked: bool) -> None:
    call = "SELECT undodb.mask(%s::regclass, %s)" if masked else "SELECT undodb.unmask(%s::regclass, %s)"
    with connect(dsn) as conn:
        conn.execute(call, table_and_column(conn, column))
    answer(
        as_json, {"column": column, "masked": masked}, f"{column} is {'masked' if masked else 'not masked'}."
    )
