"""Asks before a command does what is hard to take in at a glance."""

import sys
from typing import Annotated

import typer

from undodb.cli.failures import Failure, Status

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def confirm(warning: str, question: str, declined: str) -> None:
    if not sys.stdin.isatty():
        raise Failure(f"{warning} To go ahead, pass --yes.", Status.USAGE)
    print(f"{warning} {question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Failure(f"Not confirmed, so {declined}.")
