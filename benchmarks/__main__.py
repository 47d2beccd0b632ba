"""Runs the benchmarks on a throwaway Postgres, and prints one Markdown table."""

import argparse
import importlib
import sys
import time

from benchmarks.lab import SETTINGS, Lab
from benchmarks.report import Row, table
from undodb.admin.binaries import ServerError, find_binaries
from undodb.admin.server import Server

# Each is a module of this package with a function `run(lab: Lab) -> Iterator[Row]`.
NAMES = (
    "tpcb",
    "bulk",
    "loading",
    "million",
    "long_history",
    "past",
    "merge",
    "upgrade",
    "guard",
    "proxy",
    "schema",
    "ddl",
    "production",
    "console",
    "notifications",
    "cluster",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; default: all")
    parser.add_argument(
        "--quick", action="store_true", help="a tenth of the rows and few rounds; no verdicts"
    )
    parser.add_argument("--postgres", type=int, metavar="VERSION", help="the major version to run on")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(NAMES)):
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(NAMES)}")

    rows: list[Row] = []
    with Server(find_binaries(arguments.postgres), SETTINGS) as server:
        lab = Lab(server, quick=arguments.quick)
        for name in arguments.names or NAMES:
            print(f"Measuring {name}.", file=sys.stderr)
            start = time.monotonic()
            for row in importlib.import_module(f"benchmarks.{name}").run(lab):
                print(f"  {row.measure}: {row.figure or 'not measured'}", file=sys.stderr)
                rows.append(row)
            lab.clear()
            print(f"  That took {time.monotonic() - start:.0f} s.", file=sys.stderr)
        print(lab.describe(), table(rows, verdicts=not lab.quick), *lab.notes, sep="\n\n")


if __name__ == "__main__":
    try:
        main()
    except ServerError as error:
        sys.exit(str(error))
