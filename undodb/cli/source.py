"""Reads SQL from an argument, standard input or a file, however an editor saved it."""

import json
import re
import sys
from pathlib import Path
from typing import BinaryIO

from undodb.classify.limits import MAX_BYTES
from undodb.cli.failures import Failure, Status

_NOTHING = re.compile(r"(?:[\s;]++|--[^\r\n]*+|/\*(?:[^*/]|\*(?!/)|/(?!\*))*+\*/)*+")


def read_sql(argument: str | None, file: Path | None) -> str:
    if (argument is None) == (file is None):
        raise Failure(
            "Give the SQL once: as an argument, as - for standard input, or with --file.", Status.USAGE
        )
    if argument == "-" or file == Path("-"):
        name, text = "Standard input", _read(sys.stdin.buffer, "Standard input")
    elif file is not None:
        name, text = str(file), _read_file(file)
    elif re.fullmatch(r"--?[\w-]+(=\S*)?", argument or ""):
        raise Failure(f"No such option: {argument}. See: undodb exec --help", Status.USAGE)
    else:
        name, text = "The argument", argument or ""
    text = text.lstrip("\ufeff").removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z.
    if _NOTHING.fullmatch(text):
        raise Failure(f"{name} holds no SQL statement. Give at least one.")
    return text


def _read_file(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            return _read(stream, str(path))
    except OSError as error:
        raise Failure(f"Cannot read {path}: {error.strerror}. Give --file the path of a SQL file.") from None


def _read(stream: BinaryIO, name: str) -> str:
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Failure(
            f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB. Split it into smaller pieces."
        )
    encoding = json.detect_encoding(data)  # SQL, like JSON, starts with a mark or an ASCII character.
    binary = Failure(f"{name} is not text. Give plain SQL, not an archive or a dump in a binary format.")
    try:
        # From bytes, so that a CRLF inside a string literal stays one.
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if error.encoding == "utf-8" and b"\0" in data:
            raise binary from None
        # Legacy encodings cannot be told apart, and a wrong guess would write wrong data.
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise Failure(
            f"{name} is not valid {error.encoding.upper()} text at line {line}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise binary
    return text
