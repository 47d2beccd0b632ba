"""The arguments that several commands share."""

import json
from typing import Annotated

import typer


def _checked_key(text: str | None) -> str | None:
    """The text goes to the server as it is, because Python would round a long decimal."""
    try:
        if text is None or isinstance(json.loads(text), dict):
            return text
    except (ValueError, RecursionError):
        pass
    raise typer.BadParameter("""a key is a JSON object, such as '{"id": 7}'""")


Dsn = Annotated[
    str | None,
    typer.Option(
        "--dsn",
        metavar="DSN",
        help="The database. Default: UNDODB_DSN, DATABASE_URL, then libpq's variables.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
Limit = Annotated[
    int, typer.Option(min=0, max=2**62, metavar="N", help="Show at most this many; 0 shows all.")
]
Role = Annotated[str, typer.Argument(metavar="ROLE", help="A Postgres role's exact name.")]

KEY = typer.Option(metavar="JSON", callback=_checked_key, help="""One row's key, such as '{"id": 7}'.""")
