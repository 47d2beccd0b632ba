"""demo."""

import socket
from contextlib import nullcontext
from typing import Annotated

import typer

from undodb.cli.commands.console import Port, listen, serve
from undodb.cli.failures import Failure, Status
from undodb.cli.terminal import progress, say


def demo(
    console: Annotated[
        bool, typer.Option("--console", help="Then open the web console on the demo's data.")
    ] = False,
    port: Port = None,
    dsn: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """See the whole story on a throwaway Postgres. Touches no database of yours."""
    if port is not None and not console:
        raise Failure("--port needs --console. See: undodb demo --help", Status.USAGE)
    if dsn is not None:
        say("The demo makes its own database, and leaves the one in --dsn alone.", err=True)
    with listen(port) if console else nullcontext() as listener:
        _run(listener)
    say()
    say("The throwaway Postgres is gone. On your own database: ", ("undodb install --dsn DSN", "bold"))


def _run(listener: socket.socket | None) -> None:
    # These need a POSIX system, which no other command does.
    from undodb.admin.binaries import ServerError, ensure_binaries
    from undodb.admin.server import Server
    from undodb.cli import story

    try:
        server = Server(ensure_binaries(announce=lambda line: say(line, err=True)), {"fsync": "off"})
        try:
            with progress("Starting Postgres"):
                server.start()
            say((f"A throwaway Postgres is running in {server.directory}", "dim"))
            story.tell(server.dsn())
            if listener:
                story.leave_work(server.dsn())
                say("To try SQL beside it: ", (f"psql {server.dsn()}", "bold cyan"))
                serve(server.dsn(), listener, story.PERSON, opens_browser=True)
        finally:
            server.close()
    except ServerError as error:
        raise Failure(str(error)) from None
