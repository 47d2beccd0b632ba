"""mcp, which serves the database to an agent's client."""

import secrets
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from undodb.cli.failures import Failure, Status
from undodb.cli.jsonio import emit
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
from undodb.mcp.settings import Settings

_DEFAULT = Settings()
_HTTP = "Over HTTP"

Gateway = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The tools of the MCP servers in this TOML file.")
]
ShellRoot = Annotated[
    Path | None, typer.Option("--shell", metavar="FOLDER", help="A tool that runs commands in this folder.")
]


def _for_http(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=_HTTP, **more)


def mcp(
    context: typer.Context,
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
    no_ddl: Annotated[bool, typer.Option("--no-ddl", help="Refuse changes to the schema.")] = False,
    gateway: Gateway = None,
    shell: ShellRoot = None,
    http: Annotated[
        bool,
        typer.Option("--http", help="Serve Streamable HTTP, behind a bearer token.", rich_help_panel=_HTTP),
    ] = False,
    host: Annotated[str, _for_http("ADDRESS", "Any but a loopback address needs TLS.")] = "127.0.0.1",
    port: Annotated[int, _for_http("N", "0 picks a free one.", min=0, max=65535)] = 8637,
    token: Annotated[
        str | None, _for_http("TOKEN", "Default: a new one, which is printed.", envvar="UNDODB_MCP_TOKEN")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _for_http("ORIGIN", "A web page that may call. Repeatable.")
    ] = None,
    allow_host: Annotated[list[str] | None, _for_http("NAME", "A reverse proxy's name. Repeatable.")] = None,
    tls_cert: Annotated[Path | None, _for_http("FILE", "The certificate, in PEM.")] = None,
    tls_key: Annotated[Path | None, _for_http("FILE", "Its private key.")] = None,
    idle_timeout: Annotated[
        float,
        _for_http("SECONDS", "Roll back the task of a client that is silent this long.", min=1, max=86400),
    ] = 1800,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the URL and the token as JSON.", rich_help_panel=_HTTP)
    ] = False,
    task_usual: TaskUsual = False,
    task_max_rows: TaskMaxRows = None,
    task_table: TaskTable = None,
    task_invariant: TaskInvariant = None,
    task_rules: TaskRules = None,
    task_judge: TaskJudge = None,
    dsn: Dsn = None,
) -> None:
    """Serve the database to an MCP client, over standard input and output or over HTTP."""
    require_sdk("undodb mcp")
    checks = task_checks(task_max_rows, task_table, task_invariant, task_rules, task_judge, task_usual)
    settings = Settings(dsn, actor, query_timeout, elicit, approver_dsn, *checks, not no_ddl, gateway, shell)
    if not http:
        from undodb.mcp.server import serve

        _refuse_http_options(context)
        serve(settings)
        return
    from undodb.mcp import http as over_http

    origins = [each.strip().removesuffix("/") for each in allow_origin or ()]
    secret = secrets.token_urlsafe(32) if token is None else token.strip()
    door = over_http.Door(
        secret, host.strip(), port, origins, allow_host or (), tls_cert, tls_key, idle_timeout
    )
    over_http.serve(settings, door, lambda url: _announce(url, None if token else secret, as_json))


def require_sdk(what: str) -> None:
    if find_spec("mcp") is None:
        raise Failure(f"{what} needs the MCP SDK. Run: pip install 'undodb[mcp]'")


def _refuse_http_options(context: typer.Context) -> None:
    """Without --http, the server would wait on its standard input, and seem to hang."""
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if getattr(option, "rich_help_panel", None) == _HTTP and source and source.name == "COMMANDLINE":
            raise Failure(f"{option.opts[0]} goes with --http. Add that, or leave it out.", Status.USAGE)


def _announce(url: str, new_token: str | None, as_json: bool) -> None:
    """A token that the operator gave is not printed, since the output may be a log."""
    if as_json:
        emit({"url": url, "token": new_token})
    else:
        say("The MCP server is at ", (url, "bold cyan"))
        say(f"Authorization: Bearer {new_token}" if new_token else "Clients send the token that you gave.")
    sys.stdout.flush()
