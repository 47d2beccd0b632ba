"""Strikes a bank under load with faults, audits it, and prints the counts. Fails if a check does."""

import argparse
import signal
import sys
from functools import partial

from benchmarks.faults.report import report
from benchmarks.faults.trial import run
from benchmarks.faults.waiting import Stuck
from undodb.admin.binaries import ServerError, find_binaries


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev faults", description=__doc__)
    parser.add_argument("--short", action="store_true", help="one light round, as in the tests")
    parser.add_argument("--rounds", type=int, help="how often each fault strikes at each moment; default: 3")
    parser.add_argument("--seed", type=int, default=1, help="for the work and the order of the faults")
    parser.add_argument("--postgres", type=int, metavar="VERSION", help="the major version to run on")
    parser.add_argument("--recorder", choices=("sql", "native"), default="sql")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding cleans up.
    trial = run(
        find_binaries(arguments.postgres),
        arguments.seed,
        arguments.rounds or (1 if arguments.short else 3),
        short=arguments.short,
        say=partial(print, file=sys.stderr),
        recorder=arguments.recorder,
    )
    print(report(trial))
    return 1 if any(trial.findings.values()) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ServerError, Stuck) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
