"""demo."""

from typing import Annotated

import typer

from undodb.cli.failures import Failure
from undodb.cli.terminal import progress, say


def demo(dsn: Annotated[str | None, typer.Option(hidden=True)] = None) -> None:
    """See the whole story on a throwaway Postgres. Touches no database of yours."""
    # These need a POSIX system, which no other command does.
    from undodb.admin.binaries import ServerError, ensure_binaries
    from undodb.admin.server import Server
    from undodb.cli.story import tell

    if dsn is not None:
        say("The demo makes its own database, and leaves the one in --dsn alone.", err=True)
    try:
        server = Server(ensure_binaries(announce=lambda line: say(line, err=True)), {"fsync": "off"})
        try:
            with progress("Starting Postgres"):
                server.start()
            say((f"A throwaway Postgres is running in {server.directory}", "dim"))
            tell(server.dsn())
        finally:
            server.close()
    except ServerError as error:
        raise Failure(str(error)) from None
    say()
    say("The throwaway Postgres is gone. On your own database: ", ("undodb install --dsn DSN", "bold"))
