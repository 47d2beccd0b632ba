"""agent, operator, exempt and pause: who may do what."""

import secrets
from typing import Annotated

import psycopg
import typer
from psycopg import sql

from undodb._shared.database import Connection, connect, value
from undodb._shared.dsn import url_for
from undodb.cli.failures import Failure
from undodb.cli.jsonio import answer, emit
from undodb.cli.options import Dsn, Json, Role
from undodb.cli.terminal import say
from undodb.cli.warnings import collect_warnings, warn

Actor = Annotated[str, typer.Argument(metavar="ACTOR", help="An actor's name, or a login role's.")]


def add_agent(
    role: Role,
    grant: Annotated[
        bool | None,
        typer.Option(
            "--grant/--no-grant",
            help="Let it read and write every tracked table. Default: if it has no table privileges yet.",
        ),
    ] = None,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Confine a role. One that does not exist is created, and its DSN printed."""
    with connect(dsn) as conn, conn.transaction():
        exists = value(conn, "SELECT EXISTS (SELECT FROM pg_roles WHERE rolname::text = %s)", [role])
        login_role = value(conn, "SELECT session_user")
        url = None if exists else url_for(conn.info, role, _create_role(conn, role), login_role=login_role)
        warnings = collect_warnings(conn)
        conn.execute("SELECT undodb.add_agent(%s, %s)", [role, grant])
    if as_json:
        emit({"role": role, "agent": True, "created": not exists, "dsn": url, "warnings": warnings})
        return
    if url:
        say(f"Created the agent role {role}. Its password is shown only this once:")
        say((url, "cyan"))
    else:
        say(f"{role} is now an agent role.")
    warn(warnings)


def _create_role(conn: Connection, role: str) -> str:
    """Return the new role's password. The server gets only its hash, so no log can hold it."""
    if not 0 < len(role.encode()) <= int(value(conn, "SHOW max_identifier_length")):
        raise Failure("A role's name has 1 to 63 bytes. Choose one such as support_bot.")
    password = secrets.token_hex(24)
    hashed = conn.pgconn.encrypt_password(password.encode(), role.encode(), b"scram-sha-256").decode()
    try:
        conn.execute(sql.SQL("CREATE ROLE {} LOGIN PASSWORD {}").format(sql.Identifier(role), hashed))
    except psycopg.errors.InsufficientPrivilege:
        raise Failure(
            f"There is no role {role}, and {conn.info.user} may not create one. "
            "Have it created with LOGIN, then run this again."
        ) from None
    return password


def remove_agent(role: Role, dsn: Dsn = None, as_json: Json = False) -> None:
    """Stop confining a role. It keeps its login and its privileges."""
    _call(dsn, "remove_agent", role)
    text = f"{role} is not confined, and keeps its login and its privileges."
    answer(as_json, {"role": role, "agent": False}, text)


def add_operator(role: Role, dsn: Dsn = None, as_json: Json = False) -> None:
    """Let a role see and undo every action, and answer requests."""
    _call(dsn, "add_operator", role)
    answer(as_json, {"role": role, "operator": True}, f"{role} is an operator.")


def remove_operator(role: Role, dsn: Dsn = None, as_json: Json = False) -> None:
    """Make an operator an ordinary role again."""
    _call(dsn, "remove_operator", role)
    answer(as_json, {"role": role, "operator": False}, f"{role} is not an operator.")


def exempt(role: Role, dsn: Dsn = None, as_json: Json = False) -> None:
    """Stop recording a role's writes."""
    _call(dsn, "exempt", role)
    text = f"{role} is exempt: its writes are not recorded, and cannot be undone."
    answer(as_json, {"role": role, "exempt": True}, text)


def unexempt(role: Role, dsn: Dsn = None, as_json: Json = False) -> None:
    """Record an exempt role's writes again."""
    _call(dsn, "unexempt", role)
    answer(as_json, {"role": role, "exempt": False}, f"Writes by {role} are recorded.")


def pause(actor: Actor, dsn: Dsn = None, as_json: Json = False) -> None:
    """Stop an actor's writes at once."""
    _call(dsn, "pause", actor)
    answer(as_json, {"actor": actor, "paused": True}, f"{actor} is paused, until: undodb resume {actor}")


def resume(actor: Actor, dsn: Dsn = None, as_json: Json = False) -> None:
    """Let a paused actor write again."""
    with connect(dsn) as conn:
        was_paused = value(conn, "SELECT undodb.status() -> 'paused' ? %s", [actor])
        conn.execute("SELECT undodb.resume(%s)", [actor])
    text = f"{actor} may write again." if was_paused else f"{actor} was not paused. See: undodb status"
    answer(as_json, {"actor": actor, "paused": False}, text)


def _call(dsn: str | None, function: str, name: str) -> None:
    with connect(dsn) as conn:
        conn.execute(sql.SQL("SELECT {}(%s)").format(sql.Identifier("undodb", function)), [name])
