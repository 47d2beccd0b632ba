"""What --json prints."""

import sys

from undodb._shared.exact_json import dumps
from undodb.cli.terminal import Part, say


def emit(value: object) -> None:
    """Print one line of JSON. It is ASCII, so no control character in it reaches a terminal."""
    sys.stdout.write(dumps(value) + "\n")


def answer(as_json: bool, value: object, *line: Part) -> None:
    """Print the value for a program, or the line for a person."""
    if as_json:
        emit(value)
    else:
        say(*line)
