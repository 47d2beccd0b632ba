"""console."""

import os
import socket
import sys
import webbrowser
from contextlib import suppress
from typing import Annotated

import typer

from undodb._shared.database import connect
from undodb.cli.failures import Failure, Status
from undodb.cli.options import Dsn
from undodb.cli.terminal import say

Port = Annotated[
    int | None,
    typer.Option(min=0, max=65535, metavar="N", help="The console's port. Default: 8636, or any free one."),
]


def console(
    port: Port = None,
    actor: Annotated[str, typer.Option(metavar="NAME", help="Your name, for the history.")] = "console",
    dsn: Dsn = None,
) -> None:
    """Serve the web console on this machine, behind a token."""
    if not 0 < len(actor.strip()) <= 200:
        raise Failure("--actor needs a name of 1 to 200 characters.", Status.USAGE)
    with listen(port) as listener:
        with connect(dsn):
            pass  # A wrong DSN is better told here than in the browser.
        serve(dsn, listener, actor)


def listen(port: int | None) -> socket.socket:
    try:
        from undodb.console import standalone
    except ModuleNotFoundError as error:
        raise Failure(f"The console needs {error.name}. Run: pip install 'undodb[console]'") from None
    return standalone.listen(port)


def serve(dsn: str | None, listener: socket.socket, actor: str, *, opens_browser: bool = False) -> None:
    """Run until Ctrl-C, which is how it is meant to end."""
    from undodb.console import standalone

    def announce(address: str) -> None:
        say("The console is at ", (address, "bold cyan"))
        say(("Whoever has this address can undo and approve. Ctrl-C stops the console.", "dim"))
        sys.stdout.flush()
        if opens_browser and sys.stdout.isatty() and _has_screen():
            webbrowser.open(address)

    with suppress(KeyboardInterrupt):
        standalone.serve(dsn, listener, actor, announce)


def _has_screen() -> bool:
    """Without one, a text browser would take over the terminal."""
    return sys.platform == "darwin" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
