"""proxy, which puts the gate in front of the database for a client in any language."""

import os
import signal
import socket
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import psycopg
import typer

from undodb._shared.dsn import conninfo, unreachable
from undodb.cli.failures import Failure, Status
from undodb.cli.jsonio import answer
from undodb.cli.options import Dsn, Json
from undodb.cli.terminal import say
from undodb.drivers.proxy.messages import Fatal
from undodb.drivers.proxy.server import NeedsTls, Proxy, Settings
from undodb.gate.calls import checked_text

_DEFAULT = Settings()
_A_DAY = 86400

Actor = Annotated[
    str, typer.Option(metavar="NAME", help="The name in the history. It undoes only its own actions.")
]
Wait = Annotated[
    float,
    typer.Option(min=0, max=_A_DAY, metavar="SECONDS", help="How long a held statement waits for a person."),
]


def proxy(
    actor: Actor = "proxy",
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs TLS.")
    ] = _DEFAULT.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")
    ] = _DEFAULT.port,
    wait: Wait = 0,
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="A certificate, as PEM.")] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its key, unless that is in the same file.")
    ] = None,
    max_connections: Annotated[
        int, typer.Option(min=1, metavar="N", help="Each takes one to the database.")
    ] = _DEFAULT.max_connections,
    max_message_mb: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="For one statement, or its parameters.")
    ] = _DEFAULT.max_message_bytes >> 20,
    idle_timeout: Annotated[
        float,
        typer.Option(min=0, max=7 * _A_DAY, metavar="SECONDS", help="For a silent client; 0 sets none."),
    ] = _DEFAULT.idle_seconds,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Serve the database to any Postgres client, through the gate.

    Clients use the DSN that this prints. Its password is UNDODB_PROXY_PASSWORD, or else new at each start.
    """
    settings = Settings(
        host=host.strip().strip("[]"),
        port=port,
        password=os.environ.get("UNDODB_PROXY_PASSWORD", "").strip(),
        tls=_tls(tls_cert, tls_key),
        actor=actor,
        wait=wait,
        max_connections=max_connections,
        max_message_bytes=max_message_mb << 20,
        idle_seconds=idle_timeout,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with opened(dsn, settings) as serving, suppress(KeyboardInterrupt):
        answer(as_json, {"dsn": serving.url}, serving.url)
        sys.stdout.flush()
        if not as_json:
            say(("Give clients that DSN. To stop, press Ctrl-C.", "dim"), err=True)
        while True:
            time.sleep(_A_DAY)


def opened(dsn: str | None, settings: Settings) -> Proxy:
    checked_text(settings.actor, "An actor's name", 200, "support-bot")
    try:
        return Proxy(conninfo(dsn), settings)
    except psycopg.OperationalError as error:
        raise unreachable(dsn, error) from None
    except NeedsTls:
        raise Failure(
            f"Other machines can reach {settings.host}, so it needs TLS. Give --tls-cert and --tls-key.",
            Status.USAGE,
        ) from None
    except Fatal as refusal:
        raise Failure(str(refusal)) from None
    except (OSError, UnicodeError) as error:
        cause = "there is no such host" if isinstance(error, socket.gaierror | UnicodeError) else None
        raise Failure(
            f"Cannot listen on {settings.host}, port {settings.port}: "
            f"{cause or os.strerror(getattr(error, 'errno', 0) or 0)}. Give another --host or --port."
        ) from None


def _tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key:
            raise Failure("--tls-key needs its certificate. Give --tls-cert too.", Status.USAGE)
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        cause = (
            "they are no matching, unencrypted PEM files"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise Failure(
            f"Cannot load the certificate and its key: {cause}. Check --tls-cert and --tls-key."
        ) from None
    return context
