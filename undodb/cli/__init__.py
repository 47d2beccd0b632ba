"""The `undodb` command. It reads arguments, calls the SQL functions or the wrapper, and prints."""

import gc
import io
import sys
from collections.abc import Sequence

from undodb.cli.app import run
from undodb.cli.failures import report


def main(args: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if args is None:  # The process is ours.
        gc.freeze()  # Collecting the imported modules at exit would take a tenth of a second.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return run(sys.argv[1:] if args is None else args)
        finally:
            sys.stdout.flush()  # A closed pipe must show here, and not as the interpreter exits.
    except (Exception, KeyboardInterrupt) as error:
        return report(error)
